/* The paged KV cache: its addresses, and the writing of new keys and values.
 *
 * The key cache stores one slot per lane, so a score needs no horizontal reduction. */
#pragma once

#include "attention_matmul.h"

/* Iterates over a range of positions. Each step yields `length` positions, starting at `position`,
 * that occupy consecutive slots starting at `slot`. */
typedef struct {
    const SlotRange *range;
    size_t range_position, end_position;
    size_t position, slot, length;
} SlotIterator;

INLINE SlotIterator iterate_slots(const QueryChunk *chunk, size_t begin, size_t end) {
    return (SlotIterator){.range = chunk->slot_ranges, .end_position = end, .position = begin};
}

/* Move to the next step. Return false if no position remains. */
INLINE bool advance_iterator(SlotIterator *slots) {
    slots->position += slots->length;
    if (slots->position >= slots->end_position) return false;
    while (slots->range_position + (size_t)slots->range->length <= slots->position)
        slots->range_position += (size_t)slots->range++->length;
    slots->slot = (size_t)slots->range->first_slot + (slots->position - slots->range_position);
    slots->length =
        min_size(slots->range_position + (size_t)slots->range->length, slots->end_position) -
        slots->position;
    return true;
}

/* `head` indexes the query heads, then the key heads, then the value heads. */
INLINE const float *get_qkv_head(const AttentionParams *params, size_t row, size_t head) {
    return params->qkv +
           (row * (params->num_heads + 2 * params->kv_num_heads) + head) * params->head_size;
}

INLINE void apply_rotary_embedding(float *output, const float *input, const AttentionParams *params,
                                   size_t position) {
    const size_t pair_count = params->rotary_pair_count;
    for (size_t i = 2 * pair_count; i < params->head_size; i++) output[i] = input[i];
    if (!pair_count) return;
    const float *cos = params->cos_cache + position * pair_count;
    const float *sin = params->sin_cache + position * pair_count;
    if (params->rotary_interleaved) {
        for (size_t i = 0; i < pair_count; i++) {
            output[2 * i] = input[2 * i] * cos[i] - input[2 * i + 1] * sin[i];
            output[2 * i + 1] = input[2 * i + 1] * cos[i] + input[2 * i] * sin[i];
        }
        return;
    }
    size_t i = 0;
    for (; i + LANES <= pair_count; i += LANES) {
        const FloatVector x = load_floats(input + i), y = load_floats(input + pair_count + i);
        const FloatVector cosines = load_floats(cos + i), sines = load_floats(sin + i);
        store_floats(output + i, x * cosines - y * sines);
        store_floats(output + pair_count + i, y * cosines + x * sines);
    }
    for (; i < pair_count; i++) {
        output[i] = input[i] * cos[i] - input[pair_count + i] * sin[i];
        output[pair_count + i] = input[pair_count + i] * cos[i] + input[i] * sin[i];
    }
}

INLINE void round_to_halves(float *values, size_t count) {
    for (size_t i = 0; i < count; i += LANES)
        store_floats(values + i, round_to_fp16(load_partial(values + i, count - i, 0)));
}

/* Store the rotated key and the value of `row` for one KV head. */
INLINE void write_slot(const AttentionParams *params, size_t row, size_t position, size_t kv_head,
                       size_t slot) {
    const size_t head_size = params->head_size, key_head = params->num_heads + kv_head;
    const float *value = get_qkv_head(params, row, key_head + params->kv_num_heads);
    float key[MAX_HEAD_SIZE];
    apply_rotary_embedding(key, get_qkv_head(params, row, key_head), params, position);
    slot += kv_head * params->slot_count;
    const size_t key_index = slot / LANES * head_size * LANES + slot % LANES;
    const size_t value_index = slot * get_value_stride(params);
    if (params->fp16_cache) {
        uint16_t *key_column = (uint16_t *)params->key_cache + key_index;
        uint16_t *value_row = (uint16_t *)params->value_cache + value_index;
        uint16_t fp16_key[MAX_HEAD_SIZE];
        for (size_t i = 0; i < head_size; i += LANES) {
            store_halves(fp16_key + i, load_partial(key + i, head_size - i, 0));
            store_halves(value_row + i, load_partial(value + i, head_size - i, 0));
        }
        for (size_t i = 0; i < head_size; i++) key_column[i * LANES] = fp16_key[i];
        return;
    }
    float *key_column = (float *)params->key_cache + key_index;
    float *value_row = (float *)params->value_cache + value_index;
    _Pragma("GCC unroll 4") for (size_t i = 0; i < head_size; i++) key_column[i * LANES] = key[i];
    for (size_t i = 0; i < head_size; i += LANES)
        store_floats(value_row + i, load_partial(value + i, head_size - i, 0));
}

static void run_cache_write_task(void *context, size_t chunk_index) {
    const AttentionParams *params = context;
    const QueryChunk *chunk = &params->chunks[chunk_index];
    for (SlotIterator slots = iterate_slots(chunk, chunk->first_position,
                                            chunk->first_position + chunk->token_count);
         advance_iterator(&slots);) {
        for (size_t kv_head = 0; kv_head < params->kv_num_heads; kv_head++) {
            for (size_t token = 0; token < slots.length; token++) {
                const size_t position = slots.position + token;
                const size_t row = chunk->first_row + position - chunk->first_position;
                write_slot(params, row, position, kv_head, slots.slot + token);
            }
        }
    }
}

/* Return the address of the keys of `slot`'s vector of slots, which indexes all KV heads. */
INLINE const void *get_key_address(const AttentionParams *params, size_t slot) {
    return offset_cache(params->key_cache, (slot - slot % LANES) * params->head_size,
                        params->fp16_cache);
}

INLINE const void *get_value_address(const AttentionParams *params, size_t slot) {
    return offset_cache(params->value_cache, slot * get_value_stride(params), params->fp16_cache);
}
