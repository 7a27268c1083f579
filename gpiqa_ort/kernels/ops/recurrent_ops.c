/* gpiqa.CausalConv and gpiqa.GatedDeltaRule: they validate a batch's layout and run the kernels.
 *
 * `state_segments` is [segment count][token count, source index, target index]; see StateSegment.
 *
 * `state_cache` has the shape [state count][floats per state]. The caller owns it, and the ops
 * write it in place. A layer's part of each state starts at `state_offset`. With an extra leading
 * dimension of 1, it is a temporary buffer that no later batch reads: every layer then uses offset
 * 0, so only the largest layer's size is resident. */
#include "op_context.h"

/* The first inputs and the first attribute of both ops. */
enum { INPUT, STATE_CACHE, STATE_SEGMENTS };
enum { STATE_OFFSET };

/* Fill `batch` for a layer with `state_size` floats per state. Return an error or NULL. */
static const char *read_state_batch(const OpContext *context, size_t row_count, size_t state_size,
                                    StateBatch *batch) {
    const Tensor *cache = &context->inputs[STATE_CACHE];
    const Tensor *segments = &context->inputs[STATE_SEGMENTS];
    const size_t offset = cache->rank == 3 ? 0 : context->attributes[STATE_OFFSET].as_size;
    const size_t stride = get_last_dimension(cache);
    REQUIRE(stride && offset + state_size <= stride,
            "state_cache has too few columns for this layer");
    REQUIRE(get_last_dimension(segments) == 3, "state_segments must have three columns");
    *batch = (StateBatch){segments->element_count / 3, stride, segments->data,
                          (float *)cache->data + offset};
    const int64_t state_count = (int64_t)(cache->element_count / stride);
    size_t token_count = 0;
    for (size_t i = 0; i < batch->segment_count; i++) {
        const StateSegment segment = batch->segments[i];
        REQUIRE(segment.token_count > 0, "a segment has no tokens");
        REQUIRE(segment.source_index >= ZERO_STATE && segment.source_index < state_count &&
                    segment.target_index >= 0 && segment.target_index < state_count,
                "a state index is out of bounds for state_cache");
        token_count += (size_t)segment.token_count;
    }
    REQUIRE(token_count == row_count, "state_segments and the input have different token counts");
    return NULL;
}

static bool allocate_output_like_input(OpContext *context, float **output) {
    const Tensor *input = &context->inputs[INPUT];
    return allocate_output(context, 0, input->shape, input->rank, (void **)output);
}

static const char *run_causal_conv(OpContext *context) {
    enum { WEIGHTS = STATE_SEGMENTS + 1, BIAS };
    enum { SILU = STATE_OFFSET + 1 };
    const Tensor *inputs = context->inputs;
    const size_t channel_count = get_last_dimension(&inputs[INPUT]);
    REQUIRE(inputs[WEIGHTS].rank == 2 && inputs[WEIGHTS].element_count &&
                get_last_dimension(&inputs[WEIGHTS]) == channel_count,
            "weights must be a matrix with one column for each channel of input");
    REQUIRE(!inputs[BIAS].is_present || inputs[BIAS].element_count == channel_count,
            "bias must have one element for each channel of input");
    CausalConvParams params = {
        .channel_count = channel_count,
        .kernel_size = (size_t)inputs[WEIGHTS].shape[0],
        .silu = context->attributes[SILU].as_size,
        .input = inputs[INPUT].data,
        .weights = inputs[WEIGHTS].data,
        .bias = inputs[BIAS].data,
    };
    const char *error_message =
        read_state_batch(context, inputs[INPUT].element_count / channel_count,
                         get_conv_state_size(&params), &params.batch);
    if (error_message) return error_message;
    REQUIRE(allocate_output_like_input(context, &params.output), OUT_OF_MEMORY);
    context->kernels->compute_causal_conv(&params, &context->thread_pool);
    return NULL;
}

/* Return the head count of a query or key tensor, or 0 if its shape does not fit `params`. */
static size_t count_heads(const Tensor *tensor, size_t row_count, const DeltaRuleParams *params) {
    const size_t head_count = get_last_dimension(tensor) / params->key_head_size;
    const bool is_valid = head_count && params->value_head_count % head_count == 0 &&
                          tensor->element_count == row_count * head_count * params->key_head_size;
    return is_valid ? head_count : 0;
}

static const char *run_gated_delta_rule(OpContext *context) {
    enum { VALUE = INPUT, QUERY = STATE_SEGMENTS + 1, KEY, DECAY, BETA };
    enum { KEY_HEAD_SIZE = STATE_OFFSET + 1, VALUE_HEAD_SIZE, SCALE };
    const Tensor *inputs = context->inputs;
    DeltaRuleParams params = {
        .key_head_size = context->attributes[KEY_HEAD_SIZE].as_size,
        .value_head_size = context->attributes[VALUE_HEAD_SIZE].as_size,
        .scale = context->attributes[SCALE].as_float,
        .query = inputs[QUERY].data,
        .key = inputs[KEY].data,
        .value = inputs[VALUE].data,
        .decay = inputs[DECAY].data,
        .beta = inputs[BETA].data,
    };
    REQUIRE(params.key_head_size && params.key_head_size <= MAX_HEAD_SIZE &&
                params.value_head_size && params.value_head_size <= MAX_HEAD_SIZE,
            "key_head_size and value_head_size must be from 1 to 512");
    const size_t value_row_size = get_last_dimension(&inputs[VALUE]);
    REQUIRE(value_row_size && value_row_size % params.value_head_size == 0,
            "the last dimension of value must be a positive multiple of value_head_size");
    const size_t row_count = inputs[VALUE].element_count / value_row_size;
    params.value_head_count = value_row_size / params.value_head_size;
    params.query_head_count = count_heads(&inputs[QUERY], row_count, &params);
    params.key_head_count = count_heads(&inputs[KEY], row_count, &params);
    REQUIRE(params.query_head_count && params.key_head_count,
            "query and key must have the rows of value, and head counts that divide its own");
    REQUIRE(inputs[DECAY].element_count == row_count * params.value_head_count &&
                inputs[BETA].element_count == inputs[DECAY].element_count,
            "decay and beta must have one element for each row and head of value");
    const char *error_message = read_state_batch(
        context, row_count, params.value_head_count * get_head_state_size(&params), &params.batch);
    if (error_message) return error_message;
    REQUIRE(allocate_output_like_input(context, &params.output), OUT_OF_MEMORY);
    context->kernels->compute_delta_rule(&params, &context->thread_pool);
    return NULL;
}

OpDefinition causal_conv_op = {
    .name = "CausalConv",
    .required_input_count = 4,
    .input_types = {ABI_FLOAT, ABI_FLOAT, ABI_INT32, ABI_FLOAT, ABI_FLOAT},
    .output_types = {ABI_FLOAT},
    .attributes = {{"state_offset"}, {"silu"}},
    .compute = run_causal_conv,
};

OpDefinition gated_delta_rule_op = {
    .name = "GatedDeltaRule",
    .required_input_count = 7,
    .input_types = {ABI_FLOAT, ABI_FLOAT, ABI_INT32, ABI_FLOAT, ABI_FLOAT, ABI_FLOAT, ABI_FLOAT},
    .output_types = {ABI_FLOAT},
    .attributes = {{"state_offset"}, {"key_head_size"}, {"value_head_size"},
                   {"scale", .is_float = true}},
    .compute = run_gated_delta_rule,
};
