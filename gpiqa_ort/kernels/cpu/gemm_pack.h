/* LHS packing for the GEMM: normalize each input row, quantize it, and store it in its tile. */
#pragma once

#include "simd_math.h"

#define QUANTIZE_CHUNK_SIZE 512
#define MIN_UNPACKED_M 9 /* the fewest rows that amortize LHS_UINT8 and LHS_INT16 */

INLINE size_t get_padded_k(const GemmParams *params) {
    return round_up(params->k, params->block_size);
}

INLINE size_t get_mr(const GemmParams *params) {
    return params->int8_activations ? MR_INT8 : MR_F32;
}

INLINE size_t get_group_size(const GemmParams *params) {
    return params->int8_activations ? min_size(params->block_size, INT8_GROUP_SIZE)
                                    : F32_GROUP_SIZE;
}

/* How the packed LHS stores activations. The last two go with unpacked weights. All integer formats
 * give the same int32 sums, so the choice may depend on m. */
typedef enum {
    LHS_FLOAT,
    LHS_INT8,
    /* Plus 128. The dot product has one unsigned operand, so the weights can then be signed. */
    LHS_UINT8,
    LHS_INT16,
} LhsFormat;

INLINE LhsFormat choose_lhs_format(const GemmParams *params) {
    if (!params->int8_activations) return LHS_FLOAT;
    if (params->m < MIN_UNPACKED_M || params->block_size < INT8_GROUP_SIZE) return LHS_INT8;
    if (params->bits == 4) return CENTER_INT4 ? LHS_UINT8 : LHS_INT8;
    return WIDEN_INT8 ? LHS_INT16 : LHS_INT8;
}

INLINE size_t get_lhs_tile_bytes(const GemmParams *params) {
    const LhsFormat format = choose_lhs_format(params);
    const size_t group_bytes = format == LHS_FLOAT   ? sizeof(F32LhsGroup)
                               : format == LHS_INT16 ? sizeof(Int16LhsGroup)
                                                     : sizeof(Int8LhsGroup);
    return get_padded_k(params) / get_group_size(params) * group_bytes;
}

/* With ACTIVATIONS_PER_ROW, an activation is (quantized value + offset) * scale. */
typedef struct {
    float scale, offset;
} RowQuantization;

/* The workspace holds the packed tiles, and then one RowQuantization per row. */
INLINE size_t get_packed_lhs_bytes(const GemmParams *params) {
    return ceil_div(params->m, get_mr(params)) * get_lhs_tile_bytes(params);
}

INLINE RowQuantization *get_row_quantizations(const GemmParams *params) {
    return (RowQuantization *)((char *)params->workspace + get_packed_lhs_bytes(params));
}

static size_t get_gemm_workspace_size(const GemmParams *params) {
    return get_packed_lhs_bytes(params) + params->m * sizeof(RowQuantization);
}

typedef struct {
    const float *values, *norm_weight;
    size_t k;
    float inverse_rms;
    bool is_rounded;
} InputRow;

INLINE InputRow make_input_row(const GemmParams *params, size_t row) {
    InputRow input = {params->input + row * params->k, params->norm_weight, params->k, 1,
                      params->rounds_input};
    if (params->norm_weight) {
        FloatVector square_sum = broadcast_float(0);
        for (size_t offset = 0; offset < params->k; offset += LANES) {
            FloatVector x = load_partial(input.values + offset, params->k - offset, 0);
            square_sum = multiply_add(x, x, square_sum);
        }
        input.inverse_rms = 1 / sqrtf(reduce_sum(square_sum) / (float)params->k + params->epsilon);
    }
    return input;
}

/* Load one normalized vector, padded with 0 past k. `is_in_bounds` omits the bounds check. */
INLINE FloatVector load_input(InputRow input, size_t offset, bool is_in_bounds) {
    if (!is_in_bounds && offset >= input.k) return broadcast_float(0);
    const size_t count = is_in_bounds ? LANES : input.k - offset;
    FloatVector x = load_partial(input.values + offset, count, 0);
    if (input.norm_weight)
        x = x * input.inverse_rms * load_partial(input.norm_weight + offset, count, 0);
    return input.is_rounded ? round_to_fp16(x) : x;
}

/* Compared as an integer, NaN is the maximum magnitude, so it propagates to the output. */
INLINE FloatVector max_magnitudes(FloatVector a, FloatVector b) {
    return (FloatVector)max_ints((IntVector)a, (IntVector)b);
}

/* Store the `group_size` quantized activations of `row` in `lhs`. Return their sum, or 0 with
 * LHS_UINT8, which needs no correction per row. */
INLINE int32_t store_group(Int8LhsGroup *lhs, size_t row, const IntVector *quantized,
                           size_t group_size, bool is_int4, LhsFormat format) {
    /* The low nibbles of an int4 weight word hold its even k, and the high nibbles its odd k. */
    const Int8x16 order = is_int4 ? (Int8x16){0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15}
                                  : (Int8x16){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const int8_t sign_mask = format == LHS_UINT8 ? INT8_MIN : 0;
    _Pragma("GCC unroll 2") for (size_t k_offset = 0; k_offset < group_size; k_offset += 16) {
        const Int8x16 bytes = narrow_to_int8s(quantized + k_offset / LANES) ^ sign_mask;
        pack_lhs_int8(lhs, row, k_offset, shuffle_bytes(bytes, order));
    }
    if (format == LHS_UINT8) return 0;
    FloatVector sum = broadcast_float(0);
    _Pragma("GCC unroll 8") for (size_t j = 0; j < group_size / LANES; j++)
        sum = add_as_uints(sum, (FloatVector)quantized[j]);
    REDUCE_LANES(sum, add_as_uints);
    return ((IntVector)sum)[0];
}

/* ACTIVATIONS_PER_BLOCK: each block's maximum magnitude maps to 127. `has_full_blocks` states that
 * `block_size` divides k. */
INLINE void quantize_per_block(const GemmParams *params, InputRow input, void *tile, size_t row,
                               size_t block_size, bool has_full_blocks) {
    const LhsFormat format = choose_lhs_format(params);
    const size_t group_size = min_size(block_size, INT8_GROUP_SIZE);
    const bool is_int4 = params->bits == 4;
    const int32_t zero_point = params->zero_points ? 1 : is_int4 ? 8 : 128 - INT8_WEIGHT_OFFSET;
    const int32_t correction_mask = params->zero_points ? 0xffff : -1;

    /* Each pass covers several blocks, because one block is a long dependency chain. */
    const size_t vectors_per_block = block_size / LANES;
    const size_t blocks_per_chunk = min_size(LANES, QUANTIZE_CHUNK_SIZE / block_size);
    for (size_t start = 0, group = 0; start < input.k; start += blocks_per_chunk * block_size) {
        const size_t block_count =
            min_size(blocks_per_chunk, ceil_div(input.k - start, block_size));
        FloatVector values[QUANTIZE_CHUNK_SIZE / LANES];
        float absmax[LANES] = {0}, inverse_scales[LANES], scales[LANES];
        for (size_t block = 0; block < block_count; block++) {
            FloatVector maximum = broadcast_float(0);
            _Pragma("GCC unroll 8")
            for (size_t j = block * vectors_per_block, i = 0; i < vectors_per_block; i++, j++) {
                values[j] = load_input(input, start + j * LANES, has_full_blocks);
                maximum = max_magnitudes(maximum, (FloatVector)((IntVector)values[j] & INT32_MAX));
            }
            REDUCE_LANES(maximum, max_magnitudes);
            absmax[block] = maximum[0];
        }
        /* Below 1e-36, 127 / absmax could overflow, so the block is quantized to zeros. */
        store_floats(inverse_scales, blend_floats(load_floats(absmax) > 1e-36f,
                                                  127 / load_floats(absmax), broadcast_float(0)));
        store_floats(scales, load_floats(absmax) / 127);

        for (size_t offset = 0; offset < block_count * block_size; offset += group_size) {
            IntVector quantized[INT8_GROUP_SIZE / LANES] = {0};
            _Pragma("GCC unroll 8") for (size_t j = 0; j < group_size / LANES; j++)
                quantized[j] =
                    round_to_ints(values[offset / LANES + j] * inverse_scales[offset / block_size]);
#if WIDEN_INT8
            if (format == LHS_INT16) {
                Int16LhsGroup *lhs = (Int16LhsGroup *)tile + group++;
                pack_lhs_int16(lhs, row, quantized);
                lhs->scales[row] = scales[offset / block_size];
                continue;
            }
#endif
            Int8LhsGroup *lhs = (Int8LhsGroup *)tile + group++;
            const int32_t sum = store_group(lhs, row, quantized, group_size, is_int4, format);
            lhs->scales[row] = scales[offset / block_size];
            lhs->corrections[row] = (-zero_point * (int16_t)sum) & correction_mask;
        }
    }
}

/* ACTIVATIONS_PER_ROW: the range of the row, extended to include 0, maps to [-128, 127]. */
INLINE RowQuantization quantize_per_row(InputRow input, Int8LhsGroup *lhs, size_t row,
                                        LhsFormat format) {
    /* As integers, negative floats are below 0, and a NaN of either sign becomes a maximum. */
    FloatVector maximum = broadcast_float(0), negated_minimum = maximum;
    for (size_t start = 0; start < input.k; start += INT8_GROUP_SIZE) {
        UNROLL for (size_t j = 0; j < INT8_GROUP_SIZE / LANES; j++) {
            const FloatVector x = load_input(input, start + j * LANES, true);
            maximum = max_magnitudes(maximum, x);
            negated_minimum = max_magnitudes(negated_minimum, -x);
        }
    }
    REDUCE_LANES(maximum, max_magnitudes);
    REDUCE_LANES(negated_minimum, max_magnitudes);
    const float range = maximum[0] + negated_minimum[0];
    /* Below 1e-36, 255 / range could overflow, so the row is quantized to zeros. */
    const bool is_quantizable = range > 1e-36f && range < INFINITY;
    const float multiplier = is_quantizable ? 255 / range : 0;
    const IntVector zero_point =
        round_to_ints(broadcast_float(is_quantizable ? 127 - maximum[0] * multiplier : 0));

    for (size_t start = 0; start < input.k; start += INT8_GROUP_SIZE, lhs++) {
        IntVector quantized[INT8_GROUP_SIZE / LANES];
        UNROLL for (size_t j = 0; j < INT8_GROUP_SIZE / LANES; j++) {
            const FloatVector scaled = load_input(input, start + j * LANES, true) * multiplier;
            quantized[j] = max_ints(min_ints(round_to_ints(scaled), 127 - zero_point),
                                    -128 - zero_point) + zero_point;
        }
        lhs->corrections[row] =
            -8 * store_group(lhs, row, quantized, INT8_GROUP_SIZE, true, format);
    }
    return (RowQuantization){range / 255, (float)-zero_point[0]};
}

static void pack_lhs_tile(const GemmParams *params, size_t tile) {
    void *lhs = (char *)params->workspace + tile * get_lhs_tile_bytes(params);
    const size_t first_row = tile * get_mr(params);
    const size_t row_count = min_size(get_mr(params), params->m - first_row);
    for (size_t row = 0; row < row_count; row++) {
        const InputRow input = make_input_row(params, first_row + row);
        if (!params->int8_activations) {
            const size_t padded_k = get_padded_k(params);
            for (size_t offset = 0; offset < padded_k; offset += LANES) {
                F32LhsGroup *group = (F32LhsGroup *)lhs + offset / F32_GROUP_SIZE;
                store_floats(&group->values[row][offset % F32_GROUP_SIZE],
                             load_input(input, offset, false));
            }
        } else if (params->int8_activations == ACTIVATIONS_PER_ROW) {
            get_row_quantizations(params)[first_row + row] =
                quantize_per_row(input, lhs, row, choose_lhs_format(params));
        } else if (params->block_size == 32 && params->k % 32 == 0) {
            quantize_per_block(params, input, lhs, row, 32, true); /* the common case */
        } else {
            quantize_per_block(params, input, lhs, row, params->block_size, false);
        }
    }
}
