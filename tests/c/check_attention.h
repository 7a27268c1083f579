/* Compares the attention kernel with scalar reference code. */
#pragma once

#include "check_support.h"

/* Return element `index` of a head of qkv, after the rotary embedding of queries and keys. */
static double get_rotated_element(const AttentionParams *params, size_t position, size_t head,
                                  size_t index) {
    const size_t head_count = params->num_heads + 2 * params->kv_num_heads;
    const float *x = params->qkv + (position * head_count + head) * params->head_size;
    const size_t pair_count = params->rotary_pair_count;
    if (index >= 2 * pair_count || head >= params->num_heads + params->kv_num_heads)
        return x[index];
    const size_t offset = position * pair_count + index % pair_count;
    const float paired = index < pair_count ? -x[index + pair_count] : x[index - pair_count];
    return x[index] * params->cos_cache[offset] + paired * params->sin_cache[offset];
}

/* Return get_rotated_element, rounded to the nearest half if `fp16_cache`. */
static double get_element(const AttentionParams *params, size_t position, size_t head,
                          size_t index) {
    const double x = get_rotated_element(params, position, head, index);
    if (!params->fp16_cache) return x;
    const double ulp = ldexp(1, (fabs(x) < 0x1p-14 ? -14 : ilogb(x)) - 10);
    return rint(x / ulp) * ulp;
}

static void check_attention(const KernelTable *kernels) {
    const bool has_two_partitions = !draw_below(4); /* with small heads, for a fast reference */
    const size_t length = 2 + draw_below(50) + (has_two_partitions ? 127 : 0);
    const size_t split = 1 + draw_below(length - 1), kv_num_heads = 1 + draw_below(2);
    const size_t head_size = 2 + 2 * draw_below(has_two_partitions ? 5 : 40);
    const size_t num_heads = kv_num_heads * (1 + draw_below(4)), slot_count = 384;
    const SlotRange ranges[] = {{200 + (int)draw_below(5), (int)split},
                                {(int)draw_below(9), (int)(length - split)}};
    const bool is_decoding = draw_below(2);
    const QueryChunk chunks[] = {{0, split, 0, ranges, is_decoding},
                                 {split, length - split, split, ranges, is_decoding}};
    AttentionParams params = {num_heads, kv_num_heads, head_size, .slot_count = slot_count};
    params.rotary_pair_count = draw_below(head_size / 2 + 1);
    params.sliding_window = draw_below(2) * draw_below(20);
    params.fp16_cache = draw_below(2);
    params.scale = 0.4f, params.softcap = (float)draw_below(2) * 2;
    params.chunks = chunks, params.chunk_count = 2;
    params.qkv = draw_floats(length * (num_heads + 2 * kv_num_heads) * head_size, 1);
    params.cos_cache = draw_floats(length * params.rotary_pair_count + 1, 1);
    params.sin_cache = draw_floats(length * params.rotary_pair_count + 1, 1);
    params.key_cache = allocate_zeroed(kv_num_heads * slot_count * head_size * sizeof(float));
    params.value_cache =
        allocate_zeroed(kv_num_heads * slot_count * get_value_stride(&params) * sizeof(float));
    params.output = allocate_zeroed(length * num_heads * head_size * sizeof(float));
    const bool succeeded = kernels->compute_attention(&params, &thread_pool);
    expect_near(kernels, "attention status", succeeded, true, 0);

    for (size_t query = 0; query < length * num_heads; query++) {
        const size_t query_position = query / num_heads, query_head = query % num_heads;
        const size_t key_head = num_heads + query_head / (num_heads / kv_num_heads);
        double weight_sum = 0, value_sums[MAX_HEAD_SIZE] = {0};
        for (size_t position = 0; position <= query_position; position++) {
            if (params.sliding_window && query_position - position >= params.sliding_window)
                continue;
            double score = 0;
            for (size_t i = 0; i < head_size; i++)
                score += get_element(&params, query_position, query_head, i) *
                         get_element(&params, position, key_head, i) * params.scale;
            const double weight =
                exp(params.softcap ? params.softcap * tanh(score / params.softcap) : score);
            weight_sum += weight;
            for (size_t i = 0; i < head_size; i++)
                value_sums[i] +=
                    weight * get_element(&params, position, key_head + kv_num_heads, i);
        }
        for (size_t i = 0; i < head_size; i++)
            expect_near(kernels, "attention", params.output[query * head_size + i],
                        value_sums[i] / weight_sum, 1e-5);
    }
}
