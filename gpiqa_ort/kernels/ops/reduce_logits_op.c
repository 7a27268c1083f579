/* gpiqa.ReduceLogits: validates its tensors and reduces logits. LogitsParams documents them. */
#include "op_context.h"

enum { LOGITS, TARGETS, SAMPLING_PARAMS, UNIFORM_SAMPLES, BLOCK_SIGNS };
enum { SOFTCAP };

static const char *run_reduce_logits(OpContext *context) {
    const Tensor *inputs = context->inputs;
    REQUIRE(inputs[SAMPLING_PARAMS].element_count == 3,
            "sampling_params must be [temperature, top_p, top_k]");
    const double *sampling_params = inputs[SAMPLING_PARAMS].data;
    const double temperature = sampling_params[0], top_p = sampling_params[1];
    const double top_k = sampling_params[2];
    REQUIRE(temperature >= 0 && temperature <= 1e30, "temperature must be in [0, 1e30]");
    REQUIRE(top_p > 0 && top_p <= 1, "top_p must be in (0, 1]");
    REQUIRE(top_k >= 0 && top_k <= INT32_MAX, "top_k must be in [0, 2^31)");
    REQUIRE(get_last_dimension(&inputs[TARGETS]) == 2, "targets must have two columns");
    LogitsParams params = {
        .vocab_size = get_last_dimension(&inputs[LOGITS]),
        .target_count = inputs[TARGETS].element_count / 2,
        .softcap = context->attributes[SOFTCAP].as_float,
        .temperature = (float)temperature,
        .top_p = (float)(top_p < 1e-30 ? 1e-30 : top_p),
        .top_k = (size_t)top_k,
        .logits = inputs[LOGITS].data,
        .targets = inputs[TARGETS].data,
        .uniform_samples = inputs[UNIFORM_SAMPLES].data,
    };
    REQUIRE(params.vocab_size && params.vocab_size <= INT32_MAX,
            "the last dimension of logits must be in [1, 2^31)");
    params.row_count = inputs[LOGITS].element_count / params.vocab_size;
    REQUIRE(params.temperature == 0 || inputs[UNIFORM_SAMPLES].element_count == params.row_count,
            "uniform_samples must have one element per row if temperature is positive");
    if (inputs[BLOCK_SIGNS].element_count) {
        REQUIRE(inputs[BLOCK_SIGNS].element_count ==
                    params.row_count * ceil_div(params.vocab_size, FOLD_BUCKET_COUNT),
                "block_signs must be empty or have one element per row and block of logits");
        params.block_signs = inputs[BLOCK_SIGNS].data;
    }
    for (size_t i = 0; i < params.target_count; i++) {
        const int32_t *target = params.targets + 2 * i;
        REQUIRE((size_t)target[0] < params.row_count && (size_t)target[1] < params.vocab_size,
                "a target is out of bounds for logits");
        REQUIRE(i == 0 || target[-2] <= target[0], "targets must be sorted by row");
    }
    const int64_t target_count = (int64_t)params.target_count;
    const int64_t row_count = (int64_t)params.row_count;
    const int64_t folds_shape[] = {params.block_signs ? row_count : 0, FOLD_BUCKET_COUNT};
    REQUIRE(allocate_output(context, 0, &target_count, 1, (void **)&params.logprobs) &&
                allocate_output(context, 1, &row_count, 1, (void **)&params.token_ids) &&
                allocate_output(context, 2, folds_shape, 2, (void **)&params.folds) &&
                context->kernels->reduce_logits(&params, &context->thread_pool),
            OUT_OF_MEMORY);
    return NULL;
}

OpDefinition reduce_logits_op = {
    .name = "ReduceLogits",
    .required_input_count = 5,
    .input_types = {ABI_FLOAT, ABI_INT32, ABI_DOUBLE, ABI_DOUBLE, ABI_FLOAT},
    .output_types = {ABI_DOUBLE, ABI_INT32, ABI_FLOAT},
    .attributes = {{"softcap", .is_float = true}},
    .compute = run_reduce_logits,
};
