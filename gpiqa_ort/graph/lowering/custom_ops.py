"""The names under which the C library registers its operators (see kernels/ops/)."""

CUSTOM_DOMAIN = "gpiqa"
ATTENTION = "Attention"
CAUSAL_CONV = "CausalConv"
GATED_DELTA_RULE = "GatedDeltaRule"
LINEAR = "Linear"
REDUCE_LOGITS = "ReduceLogits"
