/* gpiqa.Attention: validates a batch's layout, splits it into query chunks and runs attention.
 *
 * `segments` is [segment count][token count, slot range count]. Each segment consumes that many
 * rows of `qkv` and of `slot_ranges`. Its slot ranges cover its whole sequence, and end with the
 * slots of its own tokens.
 *
 * `kv_cache` has the shape [floats per slot][slot count]. The caller owns it, and the op writes it
 * in place. This layer's region starts at row `kv_cache_offset`. With an extra leading dimension of
 * 1, it is a temporary buffer that no later batch reads: every layer then uses offset 0, which
 * keeps that region in the CPU caches. With `fp16_cache`, each of its floats stores two halves,
 * and `kv_cache_offset` counts rows of halves. */
#include <stdlib.h>
#include <string.h>

#include "op_context.h"

#define MAX_CHUNK_TOKENS 16 /* small enough to balance the load across threads */
#define MAX_DECODING_TOKENS 8

enum { QKV, KV_CACHE, SEGMENTS, SLOT_RANGES, COS_CACHE, SIN_CACHE };
enum {
    NUM_HEADS, KV_NUM_HEADS, HEAD_SIZE, KV_CACHE_OFFSET,
    SLIDING_WINDOW, ROTARY_INTERLEAVED, SCALE, SOFTCAP, FP16_CACHE
};

static bool is_temporary_cache(const Tensor *inputs) { return inputs[KV_CACHE].rank == 3; }

/* Validate the segments, fill `chunks` and set params->chunk_count. Return an error or NULL. */
static const char *split_segments(const Tensor *inputs, size_t row_count, AttentionParams *params,
                                  QueryChunk *chunks) {
    const int32_t *segments = inputs[SEGMENTS].data;
    const SlotRange *ranges = inputs[SLOT_RANGES].data;
    size_t first_row = 0, first_range = 0;
    for (size_t i = 0; i < inputs[SEGMENTS].element_count; i += 2) {
        const size_t token_count = (size_t)segments[i], range_count = (size_t)segments[i + 1];
        REQUIRE(token_count <= row_count - first_row, "segments has more tokens than qkv");
        REQUIRE(range_count <= inputs[SLOT_RANGES].element_count / 2 - first_range,
                "segments has more slot ranges than slot_ranges");
        size_t sequence_length = 0;
        for (size_t j = first_range; j < first_range + range_count; j++) {
            const SlotRange range = ranges[j];
            REQUIRE(range.first_slot >= 0 && range.length >= 0 &&
                        (size_t)range.first_slot + (size_t)range.length <= params->slot_count,
                    "a slot range is out of bounds for kv_cache");
            sequence_length += (size_t)range.length;
        }
        REQUIRE(token_count <= sequence_length && sequence_length <= params->slot_count,
                "a segment has fewer slots than tokens, or more slots than kv_cache");
        REQUIRE(!params->rotary_pair_count || sequence_length <= (size_t)inputs[COS_CACHE].shape[0],
                "a position is out of bounds for cos_cache and sin_cache");
        for (size_t offset = 0; offset < token_count; offset += MAX_CHUNK_TOKENS)
            chunks[params->chunk_count++] = (QueryChunk){
                .first_row = first_row + offset,
                .token_count = min_size(MAX_CHUNK_TOKENS, token_count - offset),
                .first_position = sequence_length - token_count + offset,
                .slot_ranges = ranges + first_range,
                .is_decoding = !is_temporary_cache(inputs) && token_count <= MAX_DECODING_TOKENS,
            };
        first_row += token_count;
        first_range += range_count;
    }
    REQUIRE(first_row == row_count, "segments has fewer tokens than qkv");
    return NULL;
}

static const char *run_attention(OpContext *context) {
    const Tensor *inputs = context->inputs;
    const Attribute *attributes = context->attributes;
    AttentionParams params = {
        .num_heads = attributes[NUM_HEADS].as_size,
        .kv_num_heads = attributes[KV_NUM_HEADS].as_size,
        .head_size = attributes[HEAD_SIZE].as_size,
        .sliding_window = attributes[SLIDING_WINDOW].as_size,
        .rotary_interleaved = attributes[ROTARY_INTERLEAVED].as_size,
        .fp16_cache = attributes[FP16_CACHE].as_size,
        .scale = attributes[SCALE].as_float,
        .softcap = attributes[SOFTCAP].as_float,
        .rotary_pair_count = get_last_dimension(&inputs[COS_CACHE]),
        .slot_count = get_last_dimension(&inputs[KV_CACHE]),
        .qkv = inputs[QKV].data,
        .cos_cache = inputs[COS_CACHE].data,
        .sin_cache = inputs[SIN_CACHE].data,
    };
    REQUIRE(params.num_heads && params.kv_num_heads && params.num_heads % params.kv_num_heads == 0,
            "num_heads must be a positive multiple of kv_num_heads");
    REQUIRE(params.head_size && params.head_size <= MAX_HEAD_SIZE,
            "head_size must be from 1 to 512");
    const size_t qkv_row_size = (params.num_heads + 2 * params.kv_num_heads) * params.head_size;
    REQUIRE(get_last_dimension(&inputs[QKV]) == qkv_row_size,
            "the last dimension of qkv must equal (num_heads + 2 * kv_num_heads) * head_size");
    REQUIRE(get_last_dimension(&inputs[SEGMENTS]) == 2 &&
                get_last_dimension(&inputs[SLOT_RANGES]) == 2,
            "segments and slot_ranges must have two columns");
    REQUIRE(!inputs[COS_CACHE].is_present ||
                (inputs[COS_CACHE].rank == 2 &&
                 inputs[SIN_CACHE].element_count == inputs[COS_CACHE].element_count &&
                 2 * params.rotary_pair_count <= params.head_size),
            "cos_cache and sin_cache must be matrices of one size, at most head_size / 2 wide");

    const size_t key_offset = is_temporary_cache(inputs) ? 0 : attributes[KV_CACHE_OFFSET].as_size;
    const size_t value_offset = key_offset + params.kv_num_heads * params.head_size;
    const size_t end_offset = value_offset + params.kv_num_heads * get_value_stride(&params);
    REQUIRE(params.slot_count && params.slot_count % KV_CACHE_ALIGNMENT == 0,
            "the slot count of kv_cache must be a positive multiple of the KV cache alignment");
    const size_t row_bytes = params.slot_count * get_cache_element_size(params.fp16_cache);
    REQUIRE(end_offset <= inputs[KV_CACHE].element_count * sizeof(float) / row_bytes,
            "kv_cache has too few rows for this layer");
    params.key_cache = (char *)inputs[KV_CACHE].data + key_offset * row_bytes;
    params.value_cache = (char *)inputs[KV_CACHE].data + value_offset * row_bytes;

    int64_t shape[MAX_RANK];
    memcpy(shape, inputs[QKV].shape, sizeof shape);
    shape[inputs[QKV].rank - 1] = (int64_t)(params.num_heads * params.head_size);
    REQUIRE(allocate_output(context, 0, shape, inputs[QKV].rank, (void **)&params.output),
            OUT_OF_MEMORY);

    const size_t row_count = inputs[QKV].element_count / qkv_row_size;
    QueryChunk *chunks = malloc((row_count + 1) * sizeof(QueryChunk));
    REQUIRE(chunks, OUT_OF_MEMORY);
    params.chunks = chunks;
    const char *error_message = split_segments(inputs, row_count, &params, chunks);
    if (!error_message && !context->kernels->compute_attention(&params, &context->thread_pool))
        error_message = OUT_OF_MEMORY;
    free(chunks);
    return error_message;
}

OpDefinition attention_op = {
    .name = "Attention",
    .required_input_count = 4,
    .input_types = {ABI_FLOAT, ABI_FLOAT, ABI_INT32, ABI_INT32, ABI_FLOAT, ABI_FLOAT},
    .output_types = {ABI_FLOAT},
    .attributes = {{"num_heads"}, {"kv_num_heads"}, {"head_size"}, {"kv_cache_offset"},
                   {"sliding_window"}, {"rotary_interleaved"}, {"scale", .is_float = true},
                   {"softcap", .is_float = true}, {"fp16_cache", .is_optional = true}},
    .compute = run_attention,
};
