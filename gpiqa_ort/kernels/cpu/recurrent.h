/* The drivers of the causal convolution and of the gated delta rule (Yang et al., "Gated Delta
 * Networks", 2024).
 *
 * A task owns a slice of every state and visits all segments in order, so a trie needs no
 * synchronization. A token's arithmetic is the same wherever its segment starts. */
#pragma once

#include "simd_math.h"

#define CONV_TASK_CHANNELS 256
#define PREFETCH_ROWS 2
#define DELTA_VECTORS 2
#define DELTA_COLUMNS (DELTA_VECTORS * LANES)

_Static_assert(STATE_ALIGNMENT % DELTA_COLUMNS == 0, "DELTA_COLUMNS must divide STATE_ALIGNMENT");

/* Prefetch `count` floats at `row` + `offset`, which may be out of bounds. */
INLINE void prefetch_row(const float *row, size_t offset, size_t count) {
    for (size_t i = 0; i < count; i += CACHE_LINE_BYTES / sizeof(float))
        __builtin_prefetch((const void *)((uintptr_t)row + (offset + i) * sizeof(float)));
}

/* Return the floats at `offset` in the source state of the segment after `index`, or NULL. */
static const float *find_next_state(const StateBatch *batch, size_t index, size_t offset) {
    if (index + 1 == batch->segment_count) return NULL;
    const int32_t source_index = batch->segments[index + 1].source_index;
    if (source_index == ZERO_STATE) return NULL;
    return batch->states + (size_t)source_index * batch->state_stride + offset;
}

/* Initialize `size` floats at `offset` in the target state of `segment`, and return them. */
static float *load_state(const StateBatch *batch, StateSegment segment, size_t offset,
                         size_t size) {
    float *target = batch->states + (size_t)segment.target_index * batch->state_stride + offset;
    if (segment.source_index == ZERO_STATE)
        memset(target, 0, size * sizeof(float));
    else if (segment.source_index != segment.target_index)
        memcpy(target, batch->states + (size_t)segment.source_index * batch->state_stride + offset,
               size * sizeof(float));
    return target;
}

/* The state holds the previous kernel_size - 1 input rows of the task's channels. */
static void run_conv_task(void *context, size_t task_index) {
    const CausalConvParams *params = context;
    const size_t row_size = params->channel_count, history_length = params->kernel_size - 1;
    const size_t first_channel = task_index * CONV_TASK_CHANNELS;
    const size_t width = min_size(CONV_TASK_CHANNELS, row_size - first_channel);
    const float *input = params->input + first_channel, *weights = params->weights + first_channel;
    float *output = params->output + first_channel;
    for (size_t i = 0; i < params->batch.segment_count; i++) {
        const StateSegment segment = params->batch.segments[i];
        const size_t token_count = (size_t)segment.token_count;
        float *history = load_state(&params->batch, segment, first_channel * history_length,
                                    width * history_length);
        /* Row `index` of the concatenation of `history` and the segment's input. */
#define GET_ROW(index)                                    \
    ((index) < history_length ? history + (index) * width \
                              : input + ((index) - history_length) * row_size)
        for (size_t token = 0; token < token_count; token++)
            for (size_t channel = 0; channel < width; channel += LANES) {
                const size_t count = width - channel;
                FloatVector sum = broadcast_float(0);
                for (size_t tap = 0; tap <= history_length; tap++)
                    sum = multiply_add(load_partial(weights + tap * row_size + channel, count, 0),
                                       load_partial(GET_ROW(token + tap) + channel, count, 0), sum);
                if (params->bias)
                    sum += load_partial(params->bias + first_channel + channel, count, 0);
                if (params->silu) sum /= 1 + compute_exp(-sum);
                store_partial(output + token * row_size + channel, sum, count);
            }
        for (size_t row = 0; row < history_length; row++)
            memmove(history + row * width, GET_ROW(token_count + row), width * sizeof(float));
#undef GET_ROW
        input += token_count * row_size;
        output += token_count * row_size;
    }
}

static void compute_causal_conv(const CausalConvParams *params, ThreadPool *thread_pool) {
    thread_pool->parallel_for(thread_pool, run_conv_task, (void *)params,
                              ceil_div(params->channel_count, CONV_TASK_CHANNELS));
}

/* Set `retrieved` to state^T key, in the order of summation of update_state. */
INLINE void retrieve_values(const float *state, const float *key, size_t key_size,
                            FloatVector retrieved[DELTA_VECTORS]) {
    UNROLL for (size_t v = 0; v < DELTA_VECTORS; v++) retrieved[v] = broadcast_float(0);
    for (size_t i = 0; i < key_size; i++, state += DELTA_COLUMNS)
        UNROLL for (size_t v = 0; v < DELTA_VECTORS; v++)
            retrieved[v] =
                multiply_add(load_floats(state + v * LANES), broadcast_float(key[i]), retrieved[v]);
}

/* Set state = decay * state + key * delta^T. The same pass sets `output` to state^T query and
 * `retrieved` to state^T next_key, and prefetches `next_state` unless it is NULL. */
INLINE void update_state(float *state, const float *next_state, size_t key_size, FloatVector decay,
                         const float *key, const FloatVector delta[DELTA_VECTORS],
                         const float *query, const float *next_key,
                         FloatVector output[DELTA_VECTORS], FloatVector retrieved[DELTA_VECTORS]) {
    UNROLL for (size_t v = 0; v < DELTA_VECTORS; v++) output[v] = retrieved[v] = broadcast_float(0);
    for (size_t i = 0; i < key_size; i++, state += DELTA_COLUMNS) {
        const FloatVector key_i = broadcast_float(key[i]), query_i = broadcast_float(query[i]);
        const FloatVector next_key_i = broadcast_float(next_key[i]);
        if (next_state) prefetch_row(next_state + i * DELTA_COLUMNS, 0, DELTA_COLUMNS);
        UNROLL for (size_t v = 0; v < DELTA_VECTORS; v++) {
            /* Fusing the decay's product avoids slow subnormals when the decay is tiny. */
            const FloatVector row =
                multiply_add(load_floats(state + v * LANES), decay, key_i * delta[v]);
            store_floats(state + v * LANES, row);
            output[v] = multiply_add(row, query_i, output[v]);
            retrieved[v] = multiply_add(row, next_key_i, retrieved[v]);
        }
    }
}

/* The columns of a head's state are independent. A task takes DELTA_COLUMNS of them, which stay in
 * the L1 cache for a whole segment. */
static void run_delta_rule_task(void *context, size_t task_index) {
    const DeltaRuleParams *params = context;
    const size_t head_count = params->value_head_count, key_size = params->key_head_size;
    const size_t tasks_per_head = ceil_div(params->value_head_size, DELTA_COLUMNS);
    const size_t head = task_index / tasks_per_head;
    const size_t first_column = task_index % tasks_per_head * DELTA_COLUMNS;
    const size_t column_count = params->value_head_size - first_column;
    const size_t query_stride = params->query_head_count * key_size;
    const size_t key_stride = params->key_head_count * key_size;
    const size_t value_stride = head_count * params->value_head_size;
    const float *query = params->query + head * params->query_head_count / head_count * key_size;
    const float *key = params->key + head * params->key_head_count / head_count * key_size;
    const size_t state_offset = head * get_head_state_size(params) + first_column * key_size;
    size_t head_index = head; /* into [rows][value_head_count] */
    for (size_t i = 0; i < params->batch.segment_count; i++) {
        const StateSegment segment = params->batch.segments[i];
        float *state = load_state(&params->batch, segment, state_offset, key_size * DELTA_COLUMNS);
        FloatVector retrieved[DELTA_VECTORS], delta[DELTA_VECTORS], output[DELTA_VECTORS];
        retrieve_values(state, key, key_size, retrieved);
        for (size_t remaining = (size_t)segment.token_count; remaining; remaining--) {
            const size_t value_offset = head_index * params->value_head_size + first_column;
            const FloatVector decay = compute_exp(broadcast_float(params->decay[head_index]));
            UNROLL for (size_t v = 0; v < DELTA_VECTORS; v++) {
                FloatVector value = broadcast_float(0);
                if (v * LANES < column_count)
                    value = load_partial(params->value + value_offset + v * LANES,
                                         column_count - v * LANES, 0);
                delta[v] = params->beta[head_index] * multiply_add(-decay, retrieved[v], value);
            }
            /* The rows of a head are pages apart, which defeats the hardware prefetchers. */
            const size_t later_offset = value_offset + PREFETCH_ROWS * value_stride;
            prefetch_row(query, PREFETCH_ROWS * query_stride, key_size);
            prefetch_row(key, PREFETCH_ROWS * key_stride, key_size);
            prefetch_row(params->value, later_offset, DELTA_COLUMNS);
            prefetch_row(params->output, later_offset, DELTA_COLUMNS);
            if (remaining > 1)
                update_state(state, NULL, key_size, decay, key, delta, query, key + key_stride,
                             output, retrieved);
            else
                update_state(state, find_next_state(&params->batch, i, state_offset), key_size,
                             decay, key, delta, query, key, output, retrieved);
            UNROLL for (size_t v = 0; v < DELTA_VECTORS; v++)
                if (v * LANES < column_count)
                    store_partial(params->output + value_offset + v * LANES,
                                  params->scale * output[v], column_count - v * LANES);
            query += query_stride;
            key += key_stride;
            head_index += head_count;
        }
    }
}

static void compute_delta_rule(const DeltaRuleParams *params, ThreadPool *thread_pool) {
    thread_pool->parallel_for(
        thread_pool, run_delta_rule_task, (void *)params,
        params->value_head_count * ceil_div(params->value_head_size, DELTA_COLUMNS));
}
