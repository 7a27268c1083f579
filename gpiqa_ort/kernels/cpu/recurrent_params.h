/* The arguments of the kernels of recurrent layers, whose state has one size for any length. */
#pragma once

#include "base.h"

/* The value columns of a state are padded to a multiple of two of the widest vectors. */
#define STATE_ALIGNMENT 32
#define ZERO_STATE (-1)

/* Consecutive tokens of one sequence. They continue from the state at `source_index`, or from zeros
 * for ZERO_STATE, and leave their final state at `target_index`. */
typedef struct {
    int32_t token_count, source_index, target_index;
} StateSegment;

/* The segments take effect in order, so one may read a state that an earlier one wrote. */
typedef struct {
    size_t segment_count;
    size_t state_stride; /* floats between consecutive states */
    const StateSegment *segments;
    float *states; /* this layer's part of state 0, in a layout that is private to its kernel */
} StateBatch;

/* output[t] = activation(bias + sum over j of weights[j] * input[t - (kernel_size - 1) + j]) */
typedef struct {
    StateBatch batch;
    size_t channel_count, kernel_size;
    bool silu;
    const float *input;   /* [rows][channel_count] */
    const float *weights; /* [kernel_size][channel_count] */
    const float *bias;    /* [channel_count], or NULL */
    float *output;        /* [rows][channel_count] */
} CausalConvParams;

/* For each token and value head, with the state S of [key_head_size][value_head_size]:
 *
 *   S = exp(decay) * S;  S += key * (beta * (value - S^T key))^T;  output = scale * S^T query
 *
 * Consecutive value heads share a query head and a key head. */
typedef struct {
    StateBatch batch;
    size_t query_head_count, key_head_count, value_head_count;
    size_t key_head_size, value_head_size;
    float scale;
    const float *query, *key;  /* [rows][their head count][key_head_size] */
    const float *value;        /* [rows][value_head_count][value_head_size] */
    const float *decay, *beta; /* [rows][value_head_count] */
    float *output;             /* [rows][value_head_count][value_head_size] */
} DeltaRuleParams;

static inline size_t get_conv_state_size(const CausalConvParams *params) {
    return (params->kernel_size - 1) * params->channel_count;
}

static inline size_t get_head_state_size(const DeltaRuleParams *params) {
    return params->key_head_size * round_up(params->value_head_size, STATE_ALIGNMENT);
}
