/* AArch64 with dotprod. sdot by element multiplies 4 columns by one 32-bit lane of activations.
 *
 * A full tile is computed in two halves of 6 rows and 8 columns. Each holds 12 int32 sums and 12
 * float sums in registers, which leaves 8 for the operands. */
#pragma once

#include "common/aarch64.h"

#define MR_INT8 6
#define UNPACK_INT8 1
#define SUM_BY_PARTS 1
#define INT8_SUM_REGISTERS 12

#include "common/microkernel_f32_aarch64.h"

/* Int8LhsGroup.values is [4][MR_INT8][8 bytes]: a vector holds 8 values of k for two rows, so only
 * three are live at a time. */
#define STEPS_PER_CHUNK 2
#define CHUNK_SIZE (STEPS_PER_CHUNK * KR)
#define CHUNK_WORDS (MR_INT8 * STEPS_PER_CHUNK)
#define SCALE_WORD (offsetof(Int8LhsGroup, scales) / 4)
#define CORRECTION_WORD (offsetof(Int8LhsGroup, corrections) / 4)

_Static_assert(sizeof(Int8LhsGroup) % sizeof(IntVector) == 0, "load_lhs_word reads whole vectors");

INLINE void pack_lhs_int8(Int8LhsGroup *lhs, size_t row, size_t k_offset, Int8x16 bytes) {
    int8_t *chunk = (int8_t *)lhs + k_offset * MR_INT8 + row * CHUNK_SIZE;
    vst1_s8(chunk, vget_low_s8(bytes));
    vst1_s8(chunk + MR_INT8 * CHUNK_SIZE, vget_high_s8(bytes));
}

/* Load the vector whose lane `index` % LANES is the 32-bit word `index` of `lhs`. */
INLINE UintVector load_lhs_word(const Int8LhsGroup *lhs, size_t index) {
    return load_uints((const uint32_t *)lhs + index / LANES * LANES);
}

/* Set each sum to the term that subtracts the zero point of its weights. */
INLINE void begin_dots(IntVector dots[][NR_VECTORS], size_t m, size_t vector_count,
                       const Int8LhsGroup *lhs, const uint8_t *zero_points, bool is_int4,
                       Int8Scheme scheme) {
    UNROLL for (size_t j = 0; j < vector_count; j++) {
        int16x8_t factors = {0}; /* of two vectors of columns */
        if (scheme == PER_BLOCK_WITH_ZERO_POINTS) {
            uint64_t bytes;
            memcpy(&bytes, zero_points + j / 2 * 2 * LANES, sizeof bytes);
            /* In a general register, because no vector register is free for the constant. */
            if (!is_int4) bytes = hide_value(bytes ^ 0x8080808080808080u);
            factors = vmovl_s8(vcreate_s8(bytes));
        }
        UNROLL for (size_t i = 0; i < m; i++) {
            const size_t word = CORRECTION_WORD + i, lane = word % LANES;
            const UintVector corrections = load_lhs_word(lhs, word);
            if (scheme != PER_BLOCK_WITH_ZERO_POINTS)
                EMIT_WITH_LANE("dup %0.4s, %1.s[", lane, "=w"(dots[i][j]), "w"(corrections))
            else if (j % 2 == 0)
                EMIT_WITH_LANE("smull %0.4s, %1.4h, %2.h[2*", lane, "=w"(dots[i][j]), "w"(factors),
                               "x"(corrections))
            else
                EMIT_WITH_LANE("smull2 %0.4s, %1.8h, %2.h[2*", lane, "=w"(dots[i][j]), "w"(factors),
                               "x"(corrections))
        }
    }
}

/* A tile with all its rows has no register left to hold the mask, so it makes the mask anew. */
INLINE uint8x16_t get_low_nibbles(uint8x16_t bytes, size_t m) {
    if (m < MR_INT8) return bytes & 15;
    uint8x16_t nibbles;
    __asm__("movi %0.16b, #15\n"
            "and %0.16b, %0.16b, %1.16b"
            : "=&w"(nibbles)
            : "w"(bytes));
    return nibbles;
}

/* Accumulate the 16 values of k from `k_offset` in the K group, whose weights are at `weights`. */
INLINE void accumulate_k16(IntVector dots[][NR_VECTORS], size_t m, size_t vector_count,
                           const Int8LhsGroup *lhs, size_t k_offset, const uint32_t *weights,
                           WeightFormat format) {
    UNROLL for (size_t step = k_offset / KR; step < (k_offset + 16) / KR; step++) {
        const uint32_t *row = weights + (format == WEIGHTS_INT4 ? step / 2 : step) * NR;
        uint8x16_t packed[NR_VECTORS];
        UNROLL for (size_t j = 0; j < vector_count; j++)
            packed[j] = (uint8x16_t)load_uints(row + j * LANES);
        UNROLL for (size_t j = 0; j < vector_count; j++) {
            uint8x16_t bytes = packed[j];
            if (format == WEIGHTS_INT4) bytes = step % 2 ? bytes >> 4 : get_low_nibbles(bytes, m);
            if (format == WEIGHTS_INT8) bytes ^= INT8_WEIGHT_OFFSET;
            UNROLL for (size_t i = 0; i < m; i++) {
                const size_t word = step / STEPS_PER_CHUNK * CHUNK_WORDS + i * STEPS_PER_CHUNK +
                                    step % STEPS_PER_CHUNK;
                EMIT_WITH_LANE("sdot %0.4s, %1.16b, %2.4b[", word % LANES, "+w"(dots[i][j]),
                               "w"(bytes), "w"(load_lhs_word(lhs, word)))
            }
        }
    }
}

/* Add one K block with PER_BLOCK or PER_BLOCK_WITH_ZERO_POINTS to `sums`. */
INLINE void accumulate_per_block(AccumulatorRow *sums, size_t m, const Int8LhsGroup *lhs,
                                 KBlock rhs, WeightFormat format, Int8Scheme scheme,
                                 size_t first_column, size_t vector_count) {
    const size_t group_words = (format == WEIGHTS_INT4 ? 2 : 4) * NR << rhs.has_full_groups;
    const uint32_t *weights = rhs.weights + first_column;
    for (size_t group = rhs.first_group; group < rhs.first_group + rhs.group_count;
         group++, lhs++, weights += group_words) {
        const size_t block_offset = (group >> rhs.block_shift) * NR + first_column;
        IntVector dots[MR_INT8][NR_VECTORS];
        begin_dots(dots, m, vector_count, lhs,
                   scheme == PER_BLOCK_WITH_ZERO_POINTS ? rhs.zero_points + block_offset : NULL,
                   IS_INT4_FORMAT(format), scheme);
        accumulate_k16(dots, m, vector_count, lhs, 0, weights, format);
        if (rhs.has_full_groups) accumulate_k16(dots, m, vector_count, lhs, 16, weights, format);
        UNROLL for (size_t j = 0; j < vector_count; j++) {
            const FloatVector rhs_scale = load_floats(rhs.scales + block_offset + j * LANES);
            UNROLL for (size_t i = 0; i < m; i++) {
                const size_t word = SCALE_WORD + i;
                FloatVector scale;
                EMIT_WITH_LANE("fmul %0.4s, %1.4s, %2.s[", word % LANES, "=w"(scale),
                               "w"(rhs_scale), "w"(load_lhs_word(lhs, word)))
                sums[i][j] = multiply_add(convert_to_floats(dots[i][j]), scale, sums[i][j]);
            }
        }
    }
}

/* Add one K block with PER_ROW to `sums`, by parts: `dots` runs on through all groups. */
INLINE void accumulate_per_row(AccumulatorRow *sums, size_t m, const Int8LhsGroup *lhs, KBlock rhs,
                               WeightFormat format, size_t first_column, size_t vector_count) {
    IntVector dots[MR_INT8][NR_VECTORS];
    UNROLL for (size_t i = 0; i < m; i++) UNROLL for (size_t j = 0; j < vector_count; j++)
        dots[i][j] = broadcast_int(0);
    const uint32_t *weights = rhs.weights + first_column;
    const float *differences = rhs.scales + first_column;
    for (const Int8LhsGroup *end = lhs + rhs.group_count; lhs < end; lhs++) {
        accumulate_k16(dots, m, vector_count, lhs, 0, weights, format);
        accumulate_k16(dots, m, vector_count, lhs, 16, weights, format);
        UNROLL for (size_t i = 0; i < m; i++) UNROLL for (size_t j = 0; j < vector_count; j++) {
            if (format == WEIGHTS_INT4) dots[i][j] += lhs->corrections[i];
            sums[i][j] = multiply_add(convert_to_floats(dots[i][j]),
                                      load_floats(differences + j * LANES), sums[i][j]);
        }
        weights += (format == WEIGHTS_INT4 ? 4 : 8) * NR;
        differences += NR;
    }
}

/* See microkernel_int8.h. The weights are read sequentially, so prefetching is left to the
 * hardware. */
INLINE void gemm_int8_microkernel(AccumulatorRow *accumulators, size_t m, const Int8LhsGroup *lhs,
                                  KBlock rhs, Prefetcher *prefetcher, WeightFormat format,
                                  Int8Scheme scheme) {
    const size_t vector_count = m * NR_VECTORS < INT8_SUM_REGISTERS ? NR_VECTORS : NR_VECTORS / 2;
    lhs += rhs.first_group;
    for (size_t first = hide_value(0); first < NR_VECTORS; first += vector_count) {
        AccumulatorRow sums[MR_INT8];
        UNROLL for (size_t i = 0; i < m; i++) UNROLL for (size_t j = 0; j < vector_count; j++)
            sums[i][j] = rhs.first_group ? accumulators[i][first + j] : broadcast_float(0);
        if (scheme == PER_ROW)
            accumulate_per_row(sums, m, lhs, rhs, format, first * LANES, vector_count);
        else
            accumulate_per_block(sums, m, lhs, rhs, format, scheme, first * LANES, vector_count);
        UNROLL for (size_t i = 0; i < m; i++) UNROLL for (size_t j = 0; j < vector_count; j++)
            accumulators[i][first + j] = sums[i][j];
    }
}
