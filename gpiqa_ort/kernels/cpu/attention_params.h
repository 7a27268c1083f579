/* The arguments of the attention kernel. */
#pragma once

#include "base.h"

#define MAX_HEAD_SIZE 512
/* The KV cache's slot count and value stride are multiples of the widest vector's lanes. */
#define KV_CACHE_ALIGNMENT 16

/* Consecutive slots of the KV cache. */
typedef struct {
    int32_t first_slot, length;
} SlotRange;

/* Consecutive query tokens of one sequence. Concatenated, `slot_ranges` map each position of that
 * sequence to its slot, from position 0 through the last of these tokens. */
typedef struct {
    size_t first_row, token_count, first_position;
    const SlotRange *slot_ranges;
    bool is_decoding; /* a hint that token_count is small and that the kernel is memory-bound */
} QueryChunk;

/* Write each token's key and value to its KV cache slot, then compute causal attention. */
typedef struct {
    size_t num_heads, kv_num_heads, head_size;
    size_t rotary_pair_count; /* 0 for no rotary embedding */
    size_t sliding_window;    /* attended positions, including the query's; 0 for all */
    size_t slot_count, chunk_count;
    bool rotary_interleaved;
    /* The caches hold IEEE halves instead of floats, and the rotated queries are rounded to halves
     * too, as in an fp16 GroupQueryAttention. Rounding is to nearest even. */
    bool fp16_cache;
    float scale, softcap;
    const QueryChunk *chunks;
    const float *qkv;                   /* [rows][num_heads + 2 * kv_num_heads][head_size] */
    const float *cos_cache, *sin_cache; /* [positions][rotary_pair_count] */
    void *key_cache;                    /* [kv_num_heads][slot_count / lanes][head_size][lanes] */
    void *value_cache;                  /* [kv_num_heads][slot_count][value stride] */
    float *output;                      /* [rows][num_heads][head_size] */
} AttentionParams;

static inline size_t get_cache_element_size(bool is_fp16) {
    return is_fp16 ? sizeof(uint16_t) : sizeof(float);
}

/* Force-inlined, or GCC spills more registers in the AVX-512 attention loops. */
static inline __attribute__((always_inline)) size_t get_value_stride(const AttentionParams *params) {
    return round_up(params->head_size, KV_CACHE_ALIGNMENT);
}
