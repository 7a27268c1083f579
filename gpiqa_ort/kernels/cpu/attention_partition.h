/* The attention of one tile of queries to one partition of positions, and the merge of results. */
#pragma once

#include "attention_cache.h"

#define PARTITION_SIZE 128 /* positions */
/* One vector of padding on each side receives the lanes that lie outside a slot range. */
#define SCORE_STRIDE (PARTITION_SIZE + 2 * LANES)
/* Decoding multiplies this many values at a time, so that it reads memory almost sequentially. */
#define DECODING_VALUE_ROWS 16

/* The softmax of one query over some positions, before normalization. */
typedef struct {
    float max_score, weight_sum;
} SoftmaxSums;

/* At most ATTENTION_MR queries, each a (token, head) pair, that share one KV head. */
typedef struct {
    const QueryChunk *chunk;
    size_t kv_head, row_count;
    /* Row i attends to positions [begin[i], end[i]). Both arrays are non-decreasing. */
    size_t begin[ATTENTION_MR], end[ATTENTION_MR];
    float *outputs[ATTENTION_MR];
    /* Decoding is memory-bound, so reading a partition's keys prefetches its values, and reading
     * those prefetches the next partition's keys. */
    bool should_prefetch;
} QueryTile;

/* The rows of a QueryTile that attend to one partition, with their positions in it. */
typedef struct {
    size_t first_row, row_count;
    size_t begin[ATTENTION_MR], end[ATTENTION_MR];
} TilePartition;

/* Return the address of the keys one partition after `position`, or NULL if there are none. The
 * partition after the last is the first of the next KV head. */
static const void *find_next_keys(const AttentionParams *params, const QueryTile *tile,
                                  size_t position) {
    const size_t end = tile->end[tile->row_count - 1];
    size_t kv_head = tile->kv_head;
    position += PARTITION_SIZE;
    if (position >= round_up(end, PARTITION_SIZE)) {
        position = tile->begin[0] + position % PARTITION_SIZE;
        kv_head++;
    }
    SlotIterator slots = iterate_slots(tile->chunk, position, end);
    if (kv_head == params->kv_num_heads || !advance_iterator(&slots)) return NULL;
    return get_key_address(params, kv_head * params->slot_count + slots.slot);
}

/* Compute the unscaled scores of all rows, at each position that any row attends to. Column 0 of
 * `scores` is position partition->begin[0]. */
static void compute_scores(float *scores, const AttentionParams *params, const QueryTile *tile,
                           const TilePartition *partition, const float *queries) {
    const size_t m = partition->row_count, begin = partition->begin[0];
    CacheMatmul matmul = {
        .m = m,
        .k = params->head_size,
        .is_fp16 = params->fp16_cache,
        .lhs = queries,
        .lhs_stride = get_value_stride(params),
        .rhs_k_stride = LANES,
        .rhs_vector_stride = params->head_size * LANES,
        .output_stride = SCORE_STRIDE,
    };
    for (SlotIterator slots = iterate_slots(tile->chunk, begin, partition->end[m - 1]);
         advance_iterator(&slots);) {
        const size_t slot = tile->kv_head * params->slot_count + slots.slot;
        const size_t skipped_lanes = slot % LANES;
        matmul.vector_count = ceil_div(skipped_lanes + slots.length, LANES);
        matmul.rhs = get_key_address(params, slot);
        if (tile->should_prefetch) matmul.prefetch_source = get_value_address(params, slot);
        matmul.output = scores + (slots.position - begin) - skipped_lanes;
        /* The skipped lanes overlap the scores of earlier positions, which must be preserved. */
        FloatVector preserved[ATTENTION_MR];
        for (size_t i = 0; skipped_lanes && i < m; i++)
            preserved[i] = load_floats(matmul.output + i * SCORE_STRIDE);
        multiply_cache(&matmul);
        for (size_t i = 0; skipped_lanes && i < m; i++) {
            float *row = matmul.output + i * SCORE_STRIDE;
            store_floats(
                row, blend_floats(make_prefix_mask(skipped_lanes), preserved[i], load_floats(row)));
        }
    }
}

/* Replace the scores by their unnormalized softmax weights, and set `sums`. A row's last vector is
 * padded with -infinity. Each pass covers all rows, whose reductions then overlap. */
static void exponentiate_scores(float *scores, SoftmaxSums *sums, const TilePartition *partition,
                                float scale, float softcap) {
    float *rows[ATTENTION_MR];
    for (size_t i = 0; i < partition->row_count; i++) {
        float *row = rows[i] =
            scores + i * SCORE_STRIDE + (partition->begin[i] - partition->begin[0]);
        FloatVector maximum = broadcast_float(-INFINITY);
        for (size_t j = 0, count = partition->end[i] - partition->begin[i]; j < count; j += LANES) {
            FloatVector x = load_floats(row + j) * scale;
            if (softcap > 0) x = apply_softcap(x, softcap);
            if (count - j < LANES)
                x = blend_floats(make_prefix_mask(count - j), x, broadcast_float(-INFINITY));
            store_floats(row + j, x);
            maximum = max_floats(x, maximum);
        }
        sums[i].max_score = reduce_max(maximum);
    }
    for (size_t i = 0; i < partition->row_count; i++) {
        float *row = rows[i];
        const FloatVector maximum = broadcast_float(sums[i].max_score);
        FloatVector sum = broadcast_float(0);
        for (size_t j = 0, count = partition->end[i] - partition->begin[i]; j < count; j += LANES) {
            const FloatVector weights = compute_exp(load_floats(row + j) - maximum);
            store_floats(row + j, weights);
            sum += weights;
        }
        sums[i].weight_sum = reduce_sum(sum);
    }
}

/* Compute each row's weighted sum of values. At each position, only the rows that attend to it are
 * multiplied: a weight of 0 would propagate NaN from a later token's value. */
static void sum_values(float *value_sums, const AttentionParams *params, const QueryTile *tile,
                       const TilePartition *partition, const float *weights) {
    const size_t m = partition->row_count, value_stride = get_value_stride(params);
    const size_t *begin = partition->begin, *end = partition->end;
    /* The first matmul overwrites the sums of its rows, which without a window are all rows. */
    const bool has_late_rows = begin[m - 1] > begin[0];
    if (has_late_rows) memset(value_sums, 0, m * value_stride * sizeof(float));
    CacheMatmul matmul = {
        .vector_count = ceil_div(params->head_size, LANES),
        .is_fp16 = params->fp16_cache,
        .accumulates = has_late_rows,
        .lhs_stride = SCORE_STRIDE,
        .rhs_k_stride = value_stride,
        .rhs_vector_stride = LANES,
        .output_stride = value_stride,
    };
    size_t first_row = 0, end_row = 0;
    for (SlotIterator slots = iterate_slots(tile->chunk, begin[0], end[m - 1]);
         advance_iterator(&slots);) {
        const size_t range_end = slots.position + slots.length;
        for (size_t position = slots.position; position < range_end; position += matmul.k) {
            while (end[first_row] <= position) first_row++;
            while (end_row < m && begin[end_row] <= position) end_row++;
            size_t end_position = min_size(range_end, end[first_row]);
            if (end_row < m) end_position = min_size(end_position, begin[end_row]);
            if (tile->should_prefetch) {
                end_position = min_size(end_position, position + DECODING_VALUE_ROWS);
                matmul.prefetch_source = find_next_keys(params, tile, position);
            }
            matmul.m = end_row - first_row, matmul.k = end_position - position;
            matmul.lhs = weights + first_row * SCORE_STRIDE + position - begin[0];
            matmul.rhs = get_value_address(params, tile->kv_head * params->slot_count + slots.slot +
                                                       (position - slots.position));
            matmul.output = value_sums + first_row * value_stride;
            multiply_cache(&matmul);
            matmul.accumulates = true;
        }
    }
}

/* Return the part of `tile` in partition `index`, which may have no rows. */
INLINE TilePartition get_tile_partition(const QueryTile *tile, size_t index) {
    TilePartition partition;
    partition.first_row = partition.row_count = 0;
    for (size_t row = 0; row < tile->row_count; row++) {
        const size_t begin = max_size(tile->begin[row], index * PARTITION_SIZE);
        const size_t end = min_size(tile->end[row], (index + 1) * PARTITION_SIZE);
        if (begin >= end) continue;
        if (!partition.row_count) partition.first_row = row;
        partition.begin[partition.row_count] = begin;
        partition.end[partition.row_count++] = end;
    }
    return partition;
}

/* Compute `sums` and `value_sums` for the rows of `partition`. These and `queries` have an element
 * for each row of `tile`. */
static void attend_to_partition(SoftmaxSums *sums, float *value_sums, const AttentionParams *params,
                                const QueryTile *tile, const TilePartition *partition,
                                const float *queries) {
    if (!partition->row_count) return;
    _Alignas(CACHE_LINE_BYTES) float score_buffer[LANES + ATTENTION_MR * SCORE_STRIDE];
    float *scores = score_buffer + LANES;
    const size_t offset = partition->first_row * get_value_stride(params);
    compute_scores(scores, params, tile, partition, queries + offset);
    exponentiate_scores(scores, sums + partition->first_row, partition, params->scale,
                        params->softcap);
    sum_values(value_sums + offset, params, tile, partition, scores);
}

/* Add the result of attend_to_partition to the tile's outputs, which are the weighted sums of the
 * earlier partitions, with `totals`. A row's last partition normalizes its output. */
static void merge_partition(SoftmaxSums *totals, const AttentionParams *params,
                            const QueryTile *tile, const TilePartition *partition,
                            const SoftmaxSums *sums, const float *value_sums) {
    const size_t head_size = params->head_size;
    for (size_t i = 0; i < partition->row_count; i++) {
        const size_t row = partition->first_row + i;
        const bool is_first = partition->begin[i] == tile->begin[row];
        SoftmaxSums *total = &totals[row];
        float total_factor = 0, factor = 1;
        if (is_first) {
            *total = sums[row];
        } else {
            const float difference = sums[row].max_score - total->max_score;
            const float decay = compute_exp(broadcast_float(-fabsf(difference)))[0];
            total_factor = difference > 0 ? decay : 1;
            factor = difference > 0 ? 1 : decay;
            total->max_score = difference > 0 ? sums[row].max_score : total->max_score;
            total->weight_sum = total->weight_sum * total_factor + sums[row].weight_sum * factor;
        }
        if (partition->end[i] == tile->end[row]) {
            const float inverse_sum = 1 / total->weight_sum;
            total_factor *= inverse_sum, factor *= inverse_sum;
        }
        float *output = tile->outputs[row];
        const float *values = value_sums + row * get_value_stride(params);
        size_t j = 0;
        for (; j + LANES <= head_size; j += LANES) {
            const FloatVector x = load_floats(values + j) * factor;
            store_floats(output + j, is_first ? x : x + load_floats(output + j) * total_factor);
        }
        for (; j < head_size; j++) {
            const float x = values[j] * factor;
            output[j] = is_first ? x : x + output[j] * total_factor;
        }
    }
}
