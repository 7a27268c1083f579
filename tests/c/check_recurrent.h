/* Compares the recurrent kernels with scalar reference code, on a trie with one fork. */
#pragma once

#include "check_support.h"

#define TRIE_SEGMENT_COUNT 3

/* Return a prefix and two branches from it, in two states of `state_size` floats of garbage. */
static StateBatch draw_trie(size_t state_size, size_t *row_count) {
    StateSegment *segments = allocate_zeroed(TRIE_SEGMENT_COUNT * sizeof *segments);
    const int32_t indices[TRIE_SEGMENT_COUNT][2] = {{ZERO_STATE, 0}, {0, 1}, {0, 0}};
    *row_count = 0;
    for (size_t i = 0; i < TRIE_SEGMENT_COUNT; i++) {
        segments[i] = (StateSegment){1 + (int32_t)draw_below(5), indices[i][0], indices[i][1]};
        *row_count += (size_t)segments[i].token_count;
    }
    return (StateBatch){TRIE_SEGMENT_COUNT, state_size, segments, draw_floats(2 * state_size, 9)};
}

/* Return the row before `row` in its sequence, or -1. */
static ptrdiff_t get_parent_row(const StateBatch *batch, ptrdiff_t row) {
    const ptrdiff_t prefix_length = batch->segments[0].token_count;
    return row == prefix_length + batch->segments[1].token_count ? prefix_length - 1 : row - 1;
}

static void check_causal_conv(const KernelTable *kernels) {
    const size_t channel_count = 1 + draw_below(600);
    size_t row_count;
    CausalConvParams params = {.channel_count = channel_count, .kernel_size = 2 + draw_below(4)};
    params.batch = draw_trie(get_conv_state_size(&params), &row_count);
    params.silu = draw_below(2);
    params.input = draw_floats(row_count * channel_count, 2);
    params.weights = draw_floats(params.kernel_size * channel_count, 1);
    params.bias = draw_below(2) ? draw_floats(channel_count, 1) : NULL;
    params.output = allocate_zeroed(row_count * channel_count * sizeof(float));
    kernels->compute_causal_conv(&params, &thread_pool);
    for (size_t i = 0; i < row_count * channel_count; i++) {
        const size_t channel = i % channel_count;
        double sum = params.bias ? params.bias[channel] : 0;
        ptrdiff_t row = (ptrdiff_t)(i / channel_count);
        for (size_t tap = params.kernel_size; tap-- && row >= 0;) {
            sum += (double)params.weights[tap * channel_count + channel] *
                   params.input[(size_t)row * channel_count + channel];
            row = get_parent_row(&params.batch, row);
        }
        expect_near(kernels, "convolution", params.output[i],
                    params.silu ? sum / (1 + exp(-sum)) : sum, 1e-5);
    }
}

/* Set `state` to one column of the state of `head` after `row`. */
static void compute_state_column(const DeltaRuleParams *params, ptrdiff_t row, size_t head,
                                 size_t column, double *state) {
    const size_t size = params->key_head_size;
    for (size_t i = 0; i < size; i++) state[i] = 0;
    if (row < 0) return;
    compute_state_column(params, get_parent_row(&params->batch, row), head, column, state);
    const size_t index = (size_t)row * params->value_head_count + head;
    const float *key =
        params->key + index / (params->value_head_count / params->key_head_count) * size;
    const double decay = exp(params->decay[index]);
    double delta = params->value[index * params->value_head_size + column];
    for (size_t i = 0; i < size; i++) delta -= (state[i] *= decay) * key[i];
    for (size_t i = 0; i < size; i++) state[i] += key[i] * delta * params->beta[index];
}

static void check_delta_rule(const KernelTable *kernels) {
    double state[20];
    const size_t key_size = 1 + draw_below(20), value_size = 1 + draw_below(70), head_count = 4;
    DeltaRuleParams params = {.value_head_count = head_count, .scale = 0.5f};
    params.query_head_count = (size_t)1 << draw_below(3);
    params.key_head_count = (size_t)1 << draw_below(3);
    params.key_head_size = key_size, params.value_head_size = value_size;
    size_t row_count;
    params.batch = draw_trie(head_count * get_head_state_size(&params), &row_count);
    const size_t output_size = row_count * head_count * value_size;
    params.query = draw_floats(row_count * params.query_head_count * key_size, 1);
    params.key = draw_floats(row_count * params.key_head_count * key_size, 0.3f);
    params.value = draw_floats(output_size, 1);
    params.decay = draw_floats(row_count * head_count, 0.3f);
    params.beta = draw_floats(row_count * head_count, 1);
    params.output = allocate_zeroed(output_size * sizeof(float));
    kernels->compute_delta_rule(&params, &thread_pool);
    for (size_t i = 0; i < output_size; i++) {
        const size_t index = i / value_size;
        compute_state_column(&params, (ptrdiff_t)(index / head_count), index % head_count,
                             i % value_size, state);
        const float *query =
            params.query + index / (head_count / params.query_head_count) * key_size;
        double expected = 0;
        for (size_t j = 0; j < key_size; j++) expected += params.scale * state[j] * query[j];
        expect_near(kernels, "delta rule", params.output[i], expected, 2e-5);
    }
}
