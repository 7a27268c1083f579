/* AVX2's microkernel for 8-bit weights and many rows, by Winograd's inner product (1968):
 *
 *   a0 * w0 + a1 * w1 = (a0 + w1) * (a1 + w0) - a0 * a1 - w0 * w1
 *
 * The last two terms depend on only the row or only the column, and are computed once. On int16
 * operands the identity is exact, and takes one vpmaddwd per 4 products. Bytes would take a
 * vpmaddubsw as well, and the integer multiplier is the bottleneck. Here a0 and w0 stand for the
 * first 16 values of a K group, and a1 and w1 for the last 16. */
#pragma once

#include "../gemm_operands.h"

#define WINOGRAD_STEP_COUNT (INT8_GROUP_SIZE / 4)
#define WINOGRAD_ROW_COUNT 3 /* rows whose sums fit in registers beside the operands */

typedef int16_t Int16Vector __attribute__((vector_size(LANES * 4)));

/* One K group of unpacked weights: pairs of int16 less their zero point, and -sum(w0 * w1). */
typedef struct {
    Int16Vector pairs[2 * WINOGRAD_STEP_COUNT][NR_VECTORS];
    IntVector corrections[NR_VECTORS];
} Int16RhsGroup;

/* Store one K group of quantized activations, and -sum(a0 * a1). */
INLINE void pack_lhs_int16(Int16LhsGroup *lhs, size_t row, const IntVector *quantized) {
    IntVector halves[2];
    UNROLL for (size_t half = 0; half < 2; half++, quantized += 2) {
        const __m256i int16s = _mm256_packs_epi32((__m256i)quantized[0], (__m256i)quantized[1]);
        halves[half] = (IntVector)_mm256_permute4x64_epi64(int16s, 0xd8);
    }
    memcpy(lhs->values[row], halves, sizeof halves);
    FloatVector sum = (FloatVector)multiply_int16s(halves[0], halves[1]);
    REDUCE_LANES(sum, add_as_uints);
    lhs->corrections[row] = -((IntVector)sum)[0];
}

static inline void unpack_int8_to_int16(void *unpacked, const KBlock *rhs) {
    Int16RhsGroup *output = unpacked;
    const uint32_t *weights = rhs->weights;
    for (size_t group = 0; group < rhs->group_count;
         group++, output++, weights += INT8_GROUP_SIZE / 4 * NR) {
        UNROLL for (size_t j = 0; j < NR_VECTORS; j++) {
            const IntVector zero_points = load_zero_points(rhs, group, j, 8) * 0x10001;
            UNROLL for (size_t pair = 0; pair < 2 * WINOGRAD_STEP_COUNT; pair++) {
                /* An index with its top bit set selects 0. */
                const UintVector order = (UintVector){0, 4, 8, 12, 0, 4, 8, 12} * 0x10001 +
                                         (pair % 2 ? 0x80038002u : 0x80018000u);
                const UintVector bytes = load_uints(weights + pair / 2 * NR + j * LANES);
                output->pairs[pair][j] =
                    (Int16Vector)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)order) -
                    (Int16Vector)zero_points;
            }
            IntVector sum = {0};
            UNROLL for (size_t step = 0; step < WINOGRAD_STEP_COUNT; step++)
                sum += multiply_int16s((IntVector)output->pairs[step][j],
                                       (IntVector)output->pairs[step + WINOGRAD_STEP_COUNT][j]);
            output->corrections[j] = -sum;
        }
    }
}

/* Accumulate one K group into `row_count` rows from `first_row`. Both are constants. */
INLINE void accumulate_winograd_rows(AccumulatorRow *accumulators, size_t first_row,
                                     size_t row_count, const Int16LhsGroup *lhs,
                                     const Int16RhsGroup *rhs, const float *scales) {
    IntVector dots[WINOGRAD_ROW_COUNT][NR_VECTORS];
    UNROLL for (size_t i = 0; i < row_count; i++) UNROLL for (size_t j = 0; j < NR_VECTORS; j++)
        dots[i][j] = rhs->corrections[j] + lhs->corrections[first_row + i];
    UNROLL for (size_t step = 0; step < WINOGRAD_STEP_COUNT; step++) {
        UNROLL for (size_t i = 0; i < row_count; i++) {
            const int32_t *values = lhs->values[first_row + i];
            const Int16Vector a0 = (Int16Vector)broadcast_int(values[step]);
            const Int16Vector a1 = (Int16Vector)broadcast_int(values[step + WINOGRAD_STEP_COUNT]);
            UNROLL for (size_t j = 0; j < NR_VECTORS; j++) {
                const Int16Vector w0 = rhs->pairs[step][j];
                const Int16Vector w1 = rhs->pairs[step + WINOGRAD_STEP_COUNT][j];
                dots[i][j] += multiply_int16s((IntVector)(a0 + w1), (IntVector)(a1 + w0));
                PIN_TO_REGISTER(dots[i][j]);
            }
        }
    }
    UNROLL for (size_t i = 0; i < row_count; i++) UNROLL for (size_t j = 0; j < NR_VECTORS; j++) {
        FloatVector *sum = &accumulators[first_row + i][j];
        const FloatVector scale = load_floats(scales + j * LANES) * lhs->scales[first_row + i];
        *sum = multiply_add(convert_to_floats(dots[i][j]), scale, *sum);
    }
}

/* Accumulate one K block into an m x NR tile. `m` must be a compile-time constant. */
INLINE void gemm_int16_microkernel(AccumulatorRow *accumulators, size_t m, const Int16LhsGroup *lhs,
                                   KBlock rhs, Prefetcher *prefetcher) {
    if (!rhs.first_group) memset(accumulators, 0, m * sizeof *accumulators);
    for (size_t group = 0; group < rhs.group_count; group++) {
        prefetch_next_lines(prefetcher);
        UNROLL for (size_t row = 0; row < m; row += WINOGRAD_ROW_COUNT)
            accumulate_winograd_rows(accumulators, row, min_size(WINOGRAD_ROW_COUNT, m - row),
                                     lhs + rhs.first_group + group,
                                     (const Int16RhsGroup *)rhs.weights + group,
                                     rhs.scales + get_block_offset(&rhs, group));
    }
}
