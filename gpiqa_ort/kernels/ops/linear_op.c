/* gpiqa.Linear: validates its tensors and runs the GEMM. GemmParams documents their layouts. */
#include <stdlib.h>
#include <string.h>

#include "op_context.h"

enum { INPUT, WEIGHTS, SCALES, ZERO_POINTS, BIAS, NORM_WEIGHT, RESIDUAL, COLUMN_SUMS };
enum { K, N, BITS, BLOCK_SIZE, INT8_ACTIVATIONS, GATED, EPSILON, ROUNDINGS };
enum { ROUND_INPUT = 1, ROUND_PRODUCT = 2, ROUND_RESIDUAL = 4 }; /* the bits of ROUNDINGS */

static bool is_absent_or_has_size(const Tensor *tensor, size_t element_count) {
    return !tensor->is_present || tensor->element_count == element_count;
}

static const char *run_linear(OpContext *context) {
    const Tensor *inputs = context->inputs;
    const Attribute *attributes = context->attributes;
    GemmParams params = {
        .k = attributes[K].as_size,
        .n = attributes[N].as_size,
        .bits = attributes[BITS].as_size,
        .block_size = attributes[BLOCK_SIZE].as_size,
        .int8_activations = attributes[INT8_ACTIVATIONS].as_size,
        .gated = attributes[GATED].as_size,
        .rounds_input = attributes[ROUNDINGS].as_size & ROUND_INPUT,
        .rounds_product = attributes[ROUNDINGS].as_size & ROUND_PRODUCT,
        .rounds_residual = attributes[ROUNDINGS].as_size & ROUND_RESIDUAL,
        .epsilon = attributes[EPSILON].as_float,
        .input = inputs[INPUT].data,
        .weights = inputs[WEIGHTS].data,
        .scales = inputs[SCALES].data,
        .zero_points = inputs[ZERO_POINTS].data,
        .bias = inputs[BIAS].data,
        .column_sums = inputs[COLUMN_SUMS].data,
        .norm_weight = inputs[NORM_WEIGHT].data,
        .residual = inputs[RESIDUAL].data,
    };
    const size_t nr = context->kernels->nr;
    REQUIRE(nr, "this instruction set has no GEMM");
    REQUIRE(attributes[INT8_ACTIVATIONS].as_size <= ACTIVATIONS_PER_ROW,
            "int8_activations must be 0, 1 or 2");
    REQUIRE(params.bits == 4 || params.bits == 8 || (params.bits == 32 && !params.int8_activations),
            "bits must be 4 or 8, or 32 with float activations");
    REQUIRE(params.block_size >= 16 && params.block_size <= MAX_BLOCK_SIZE &&
                !(params.block_size & (params.block_size - 1)),
            "block_size must be a power of two from 16 to 256");
    REQUIRE(params.k && params.n && get_last_dimension(&inputs[INPUT]) == params.k,
            "K and N must be positive, and the last dimension of input must equal K");
    params.m = inputs[INPUT].element_count / params.k;

    const size_t packed_n = ceil_div(params.n, params.gated ? nr / 2 : nr) * nr;
    const size_t block_count = packed_n * ceil_div(params.k, params.block_size);
    REQUIRE(inputs[WEIGHTS].element_count == block_count * (params.block_size * params.bits / 32),
            "the size of weights does not match K and N");
    params.fp16_scales = inputs[SCALES].is_present && get_last_dimension(&inputs[SCALES]) == nr / 2;
    REQUIRE(inputs[SCALES].element_count << params.fp16_scales ==
                (params.bits == 32 ? 0 : block_count),
            "scales must have one element per block");
    REQUIRE(!params.fp16_scales || block_count / packed_n <= MAX_FP16_SCALE_BLOCKS,
            "fp16 scales need at most 256 blocks per column");
    REQUIRE(is_absent_or_has_size(&inputs[ZERO_POINTS], block_count),
            "zero_points must have one element per block");
    REQUIRE(is_absent_or_has_size(&inputs[BIAS], packed_n), "the size of bias does not match N");
    REQUIRE(is_absent_or_has_size(&inputs[NORM_WEIGHT], params.k),
            "the size of norm_weight does not match K");
    REQUIRE(is_absent_or_has_size(&inputs[RESIDUAL], params.m * params.n),
            "the size of residual does not match the output");
    if (params.int8_activations == ACTIVATIONS_PER_ROW) {
        REQUIRE(params.bits == 4 && !inputs[ZERO_POINTS].is_present && params.block_size >= 32 &&
                    params.k % params.block_size == 0,
                "per-row activations need 4 bits, no zero_points, and whole blocks of 32 or more");
        REQUIRE(inputs[COLUMN_SUMS].element_count == packed_n,
                "the size of column_sums does not match N");
    }

    int64_t shape[MAX_RANK];
    memcpy(shape, inputs[INPUT].shape, sizeof shape);
    shape[inputs[INPUT].rank - 1] = (int64_t)params.n;
    REQUIRE(allocate_output(context, 0, shape, inputs[INPUT].rank, (void **)&params.output),
            OUT_OF_MEMORY);
    char *buffer = malloc(context->kernels->get_gemm_workspace_size(&params) + CACHE_LINE_BYTES);
    REQUIRE(buffer, OUT_OF_MEMORY);
    params.workspace = buffer + -(uintptr_t)buffer % CACHE_LINE_BYTES;
    context->kernels->compute_gemm(&params, &context->thread_pool);
    free(buffer);
    return NULL;
}

OpDefinition linear_op = {
    .name = "Linear",
    .required_input_count = 2,
    .input_types = {ABI_FLOAT, ABI_UINT32, ABI_FLOAT, ABI_UINT8, ABI_FLOAT, ABI_FLOAT, ABI_FLOAT,
                    ABI_FLOAT},
    .output_types = {ABI_FLOAT},
    .attributes = {{"K"}, {"N"}, {"bits"}, {"block_size"}, {"int8_activations"}, {"gated"},
                   {"epsilon", .is_float = true}, {"roundings", .is_optional = true}},
    .compute = run_linear,
};
