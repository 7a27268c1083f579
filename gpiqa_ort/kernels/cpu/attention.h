/* The attention driver: causal attention over a paged KV cache, for prefill and decoding.
 *
 * Positions are divided into partitions of a fixed size, as in Flash-Decoding. The softmax and the
 * weighted sum of a partition run in position order, and the partitions are merged in order. The
 * result is therefore independent of the sequence's slots, of how its tokens were batched, and of
 * whether one task or several computed its partitions. */
#pragma once

#include <stdlib.h>

#include "attention_partition.h"

/* Decoding with fewer (chunk, KV head) pairs than this has a task for each partition. */
#define MIN_UNSPLIT_TASK_COUNT 16

typedef struct {
    const AttentionParams *params;
    /* If partitions have their own tasks, these are indexed [chunk][KV head][partition][query]. */
    size_t partition_count, query_count;
    SoftmaxSums *partial_sums;
    float *partial_values; /* each element is a row of the value stride */
} AttentionContext;

INLINE size_t count_queries(const AttentionParams *params, const QueryChunk *chunk) {
    return chunk->token_count * (params->num_heads / params->kv_num_heads);
}

/* Return the tile that starts at `first_query` of the (chunk, KV head) pair `pair_index`. Unless
 * `queries` is NULL, store the rotated queries in it, each in a row of the value stride. */
INLINE QueryTile load_query_tile(float *queries, const AttentionParams *params, size_t pair_index,
                                 size_t first_query) {
    const QueryChunk *chunk = &params->chunks[pair_index / params->kv_num_heads];
    const size_t queries_per_kv = params->num_heads / params->kv_num_heads;
    QueryTile tile;
    tile.chunk = chunk, tile.kv_head = pair_index % params->kv_num_heads;
    tile.row_count = min_size(ATTENTION_MR, count_queries(params, chunk) - first_query);
    tile.should_prefetch = chunk->is_decoding && !first_query; /* later tiles hit the cache */
    size_t token = first_query / queries_per_kv, head_in_group = first_query % queries_per_kv;
    for (size_t i = 0; i < tile.row_count; i++) {
        const size_t row = chunk->first_row + token, position = chunk->first_position + token;
        const size_t head = tile.kv_head * queries_per_kv + head_in_group;
        const size_t window = params->sliding_window;
        tile.end[i] = position + 1;
        tile.begin[i] = window && tile.end[i] > window ? tile.end[i] - window : 0;
        tile.outputs[i] = params->output + (row * params->num_heads + head) * params->head_size;
        if (queries) {
            float *query = queries + i * get_value_stride(params);
            apply_rotary_embedding(query, get_qkv_head(params, row, head), params, position);
            if (params->fp16_cache) round_to_halves(query, params->head_size);
        }
        if (++head_in_group == queries_per_kv) head_in_group = 0, token++;
    }
    return tile;
}

/* Compute the outputs of one (chunk, KV head) pair. If its partitions had their own tasks, only
 * merge their results. */
static void run_attention_task(void *task_context, size_t pair_index) {
    const AttentionContext *context = task_context;
    const AttentionParams *params = context->params;
    const QueryChunk *chunk = &params->chunks[pair_index / params->kv_num_heads];
    const bool is_split = context->partial_sums;
    _Alignas(CACHE_LINE_BYTES) float queries[ATTENTION_MR * MAX_HEAD_SIZE];
    _Alignas(CACHE_LINE_BYTES) float value_buffer[ATTENTION_MR * MAX_HEAD_SIZE];
    SoftmaxSums totals[ATTENTION_MR], sum_buffer[ATTENTION_MR];
    for (size_t query = 0; query < count_queries(params, chunk); query += ATTENTION_MR) {
        const QueryTile tile =
            load_query_tile(is_split ? NULL : queries, params, pair_index, query);
        for (size_t index = tile.begin[0] / PARTITION_SIZE;
             index * PARTITION_SIZE < tile.end[tile.row_count - 1]; index++) {
            const TilePartition partition = get_tile_partition(&tile, index);
            SoftmaxSums *sums = sum_buffer;
            float *value_sums = value_buffer;
            if (is_split) {
                const size_t offset =
                    (pair_index * context->partition_count + index) * context->query_count + query;
                sums = context->partial_sums + offset;
                value_sums = context->partial_values + offset * get_value_stride(params);
            } else {
                attend_to_partition(sums, value_sums, params, &tile, &partition, queries);
            }
            merge_partition(totals, params, &tile, &partition, sums, value_sums);
        }
    }
}

/* Compute the partial results of one partition of one (chunk, KV head) pair. */
static void run_partition_task(void *task_context, size_t task_index) {
    const AttentionContext *context = task_context;
    const AttentionParams *params = context->params;
    const size_t pair_index = task_index / context->partition_count;
    const QueryChunk *chunk = &params->chunks[pair_index / params->kv_num_heads];
    _Alignas(CACHE_LINE_BYTES) float queries[ATTENTION_MR * MAX_HEAD_SIZE];
    for (size_t query = 0; query < count_queries(params, chunk); query += ATTENTION_MR) {
        const QueryTile tile = load_query_tile(queries, params, pair_index, query);
        const TilePartition partition =
            get_tile_partition(&tile, task_index % context->partition_count);
        const size_t offset = task_index * context->query_count + query;
        attend_to_partition(context->partial_sums + offset,
                            context->partial_values + offset * get_value_stride(params), params,
                            &tile, &partition, queries);
    }
}

/* Set the sizes in `context`, and return whether each partition should have its own task. */
static bool plan_partition_tasks(AttentionContext *context) {
    const AttentionParams *params = context->params;
    if (params->chunk_count * params->kv_num_heads >= MIN_UNSPLIT_TASK_COUNT) return false;
    for (size_t i = 0; i < params->chunk_count; i++) {
        const QueryChunk *chunk = &params->chunks[i];
        if (!chunk->is_decoding) return false;
        const size_t length = chunk->first_position + chunk->token_count;
        context->partition_count =
            max_size(context->partition_count, ceil_div(length, PARTITION_SIZE));
        context->query_count = max_size(context->query_count, count_queries(params, chunk));
    }
    return context->partition_count > 1;
}

static bool compute_attention(const AttentionParams *params, ThreadPool *thread_pool) {
    thread_pool->parallel_for(thread_pool, run_cache_write_task, (void *)params,
                              params->chunk_count);

    AttentionContext context = {params};
    const size_t pair_count = params->chunk_count * params->kv_num_heads;
    char *buffer = NULL;
    if (plan_partition_tasks(&context)) {
        const size_t task_count = pair_count * context.partition_count;
        const size_t partial_count = task_count * context.query_count;
        const size_t float_count = partial_count * get_value_stride(params);
        buffer = malloc(CACHE_LINE_BYTES + float_count * sizeof(float) +
                        partial_count * sizeof(SoftmaxSums));
        if (!buffer) return false;
        context.partial_values = (float *)(buffer + -(uintptr_t)buffer % CACHE_LINE_BYTES);
        context.partial_sums = (SoftmaxSums *)(context.partial_values + float_count);
        thread_pool->parallel_for(thread_pool, run_partition_task, &context, task_count);
    }
    thread_pool->parallel_for(thread_pool, run_attention_task, &context, pair_count);
    free(buffer);
    return true;
}
