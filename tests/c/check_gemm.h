/* Compares the GEMM with scalar reference code. */
#pragma once

#include "check_support.h"

#define MAX_CHECKED_K 1024

static float truncate_to_bfloat16(float value) {
    int exponent;
    const float mantissa = frexpf(value, &exponent);
    return ldexpf(truncf(mantissa * 256), exponent - 8);
}

/* Write one row of the input to `activations`, quantized and then dequantized. */
static void read_activations(const GemmParams *params, size_t row, double *activations) {
    const float *x = params->input + row * params->k;
    if (params->norm_weight) {
        double square_sum = 0;
        for (size_t k = 0; k < params->k; k++) square_sum += x[k] * x[k];
        const double rms = sqrt(square_sum / (double)params->k + params->epsilon);
        for (size_t k = 0; k < params->k; k++) activations[k] = x[k] / rms * params->norm_weight[k];
        return;
    }
    const bool is_per_row = params->int8_activations == ACTIVATIONS_PER_ROW;
    const size_t block_size = is_per_row ? params->k : params->block_size;
    for (size_t begin = 0; begin < params->k; begin += block_size) {
        const size_t end = min_size(begin + block_size, params->k);
        float minimum = 0, maximum = 0;
        for (size_t k = begin; k < end; k++)
            minimum = fminf(minimum, x[k]), maximum = fmaxf(maximum, x[k]);
        const float multiplier =
            is_per_row ? 255 / (maximum - minimum) : 127 / fmaxf(maximum, -minimum);
        const float zero_point = is_per_row ? rintf(127 - maximum * multiplier) : 0;
        for (size_t k = begin; k < end; k++) {
            const double quantized = fmin(fmax(rintf(x[k] * multiplier) + zero_point, -128), 127);
            activations[k] =
                params->int8_activations ? (quantized - zero_point) / multiplier : x[k];
        }
    }
}

/* Write the k dequantized weights of one packed column to `weights`. */
static void read_weights(const GemmParams *params, size_t nr, size_t packed_column,
                         double *weights) {
    const size_t block_count = ceil_div(params->k, params->block_size);
    const size_t values_per_word = 32 / params->bits;
    const size_t panel = packed_column / nr, panel_column = packed_column % nr;
    const uint32_t *words = params->weights + panel_column +
                            panel * block_count * params->block_size / values_per_word * nr;
    for (size_t k = 0; k < params->k; k++) {
        const size_t index = (panel * block_count + k / params->block_size) * nr + panel_column;
        const int zero_point =
            params->zero_points ? params->zero_points[index] : 1 << (params->bits - 1);
        const uint32_t word = words[k / values_per_word * nr] >> k % values_per_word * params->bits;
        const double scale = params->int8_activations == ACTIVATIONS_PER_ROW
                                 ? truncate_to_bfloat16(params->scales[index])
                                 : params->scales[index];
        weights[k] = ((int)(word & ((1u << params->bits) - 1)) - zero_point) * scale;
    }
}

static double compute_reference_dot(const GemmParams *params, const double *activations,
                                    const double *weights, size_t packed_column) {
    double sum = params->bias ? params->bias[packed_column] : 0;
    for (size_t k = 0; k < params->k; k++)
        sum += activations[k] * weights[packed_column * params->k + k];
    return sum;
}

static void run_gemm(const KernelTable *kernels, GemmParams params) {
    params.workspace = aligned_alloc(
        CACHE_LINE_BYTES, round_up(kernels->get_gemm_workspace_size(&params), CACHE_LINE_BYTES));
    kernels->compute_gemm(&params, &thread_pool);
    free(params.workspace);
}

/* A suffix of the rows runs in other tiles and other microkernels, but must give the same bits. */
static void check_batch_invariance(const KernelTable *kernels, GemmParams params) {
    const size_t skipped_count = params.m - 1 - draw_below(min_size(params.m, 12));
    const float *expected = params.output + skipped_count * params.n;
    params.m -= skipped_count;
    params.input += skipped_count * params.k;
    if (params.residual) params.residual += skipped_count * params.n;
    params.output = allocate_zeroed(params.m * params.n * sizeof(float));
    run_gemm(kernels, params);
    for (size_t i = 0; i < params.m * params.n; i++)
        expect_near(kernels, "GEMM in a smaller batch", params.output[i], expected[i], 0);
}

/* The same scales must give the same bits as halves and as floats. */
static void check_fp16_scales(const KernelTable *kernels, GemmParams params, size_t scale_count) {
    uint16_t *halves = allocate_zeroed(scale_count * sizeof *halves);
    float *scales = allocate_zeroed(scale_count * sizeof *scales);
    for (size_t i = 0; i < scale_count; i++) {
        halves[i] = (uint16_t)(0x2000 | (draw_uint32() & 0x8fff));
        scales[i] = ldexpf(1024 + (halves[i] & 1023), (halves[i] >> 10 & 31) - 25);
        if (halves[i] >> 15) scales[i] = -scales[i];
    }
    params.scales = scales;
    run_gemm(kernels, params);
    const float *expected = params.output;
    params.output = allocate_zeroed(params.m * params.n * sizeof(float));
    params.scales = (const float *)halves, params.fp16_scales = true;
    run_gemm(kernels, params);
    for (size_t i = 0; i < params.m * params.n; i++)
        expect_near(kernels, "GEMM with fp16 scales", params.output[i], expected[i], 0);
}

static void check_gemm(const KernelTable *kernels) {
    GemmParams params = {.m = 1 + draw_below(40)};
    params.k = 1 + draw_below(900), params.n = 1 + draw_below(70);
    params.bits = 4u << draw_below(2), params.block_size = 16u << draw_below(5);
    params.int8_activations = (draw_below(5) + 1) % 3, params.gated = !draw_below(3);
    const bool is_per_row = params.int8_activations == ACTIVATIONS_PER_ROW;
    if (is_per_row) {
        params.bits = 4, params.block_size = max_size(params.block_size, 32);
        params.k = round_up(params.k, params.block_size);
    }
    const size_t nr = kernels->nr, outputs_per_panel = params.gated ? nr / 2 : nr;
    const size_t packed_n = ceil_div(params.n, outputs_per_panel) * nr;
    const size_t block_count = packed_n * ceil_div(params.k, params.block_size);
    const size_t word_count = block_count * params.block_size * params.bits / 32;
    uint32_t *words = allocate_zeroed(word_count * sizeof *words);
    uint8_t *zero_points = allocate_zeroed(block_count);
    for (size_t i = 0; i < word_count; i++) words[i] = draw_uint32();
    for (size_t i = 0; i < block_count; i++)
        zero_points[i] = (uint8_t)draw_below(1u << params.bits);
    params.weights = words, params.zero_points = !is_per_row && draw_below(2) ? zero_points : NULL;
    params.scales = draw_floats(block_count, 1.0f / (float)(1u << params.bits));
    params.input = draw_floats(params.m * params.k, 1);
    params.bias = draw_below(2) ? draw_floats(packed_n, 1) : NULL;
    params.residual = draw_below(2) ? draw_floats(params.m * params.n, 1) : NULL;
    params.output = allocate_zeroed(params.m * params.n * sizeof(float));
    /* Not with int8 activations, whose rounding would amplify the norm's last bit. */
    if (!params.int8_activations && draw_below(2))
        params.norm_weight = draw_floats(params.k, 1), params.epsilon = 0.01f;

    double *weights = allocate_zeroed(packed_n * params.k * sizeof *weights);
    float *column_sums = allocate_zeroed(packed_n * sizeof *column_sums);
    for (size_t column = 0; column < packed_n; column++) {
        read_weights(&params, nr, column, weights + column * params.k);
        for (size_t k = 0; k < params.k; k++) column_sums[column] += weights[column * params.k + k];
    }
    params.column_sums = column_sums;
    run_gemm(kernels, params);

    double activations[MAX_CHECKED_K];
    for (size_t i = 0; i < params.m * params.n; i++) {
        const size_t column = i % params.n;
        if (!column) read_activations(&params, i / params.n, activations);
        const size_t packed_column = column / outputs_per_panel * nr + column % outputs_per_panel;
        double expected = compute_reference_dot(&params, activations, weights, packed_column);
        double tolerance = 5e-5;
        if (params.gated) {
            const double up =
                compute_reference_dot(&params, activations, weights, packed_column + nr / 2);
            tolerance *= 1 + fabs(expected) + fabs(up); /* each factor scales the other's error */
            expected *= up / (1 + exp(-expected));
        }
        if (params.residual) expected += params.residual[i];
        expect_near(kernels, "GEMM", params.output[i], expected, tolerance);
    }
    check_batch_invariance(kernels, params);
    if (!draw_below(4)) check_fp16_scales(kernels, params, block_count);
}
