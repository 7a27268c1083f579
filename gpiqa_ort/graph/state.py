"""The argument of every graph pass."""

from dataclasses import dataclass, field

import onnx_ir as ir

from gpiqa_ort.kernels import InstructionSet
from gpiqa_ort.model.config import ModelConfig

_NO_KERNELS = InstructionSet("none", 0, 0)


@dataclass
class RewriteState:
    """The model that the passes mutate, the target's parameters, and the passes' results."""

    model: ir.Model
    config: ModelConfig

    for_export: bool = False  # the result must run on stock ONNX Runtime kernels
    isa: InstructionSet = _NO_KERNELS

    # After a cache, the masks may be valid for one new token only, as in a merged decoder.
    has_single_token_masks: bool = False
    has_float16_activations: bool = False  # they are widened to float32, and rounded explicitly
    cache_dtype: str = "float32"
    window_sizes: list[int] = field(default_factory=list)  # per layer; 0 for full attention
    floats_per_slot: int = 0  # KV cache size of one token, summed over the layers
    floats_per_state: int = 0  # recurrent state size of one sequence, summed over the layers
    vocabulary_size: int = 0
    submodels: dict[str, ir.Model] = field(default_factory=dict)  # by output file stem

    @property
    def graph(self) -> ir.Graph:
        return self.model.graph
