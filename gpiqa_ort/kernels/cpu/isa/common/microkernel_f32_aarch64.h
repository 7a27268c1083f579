/* The NEON float microkernel. fmla multiplies by one lane, so one load serves 4 values of k. */
#pragma once

#include "../../gemm_operands.h"

#define F32_SUM_REGISTERS 16

/* Accumulate one K block into `vector_count` vectors of each row, from `first_vector`. */
INLINE void accumulate_f32_columns(AccumulatorRow *accumulators, size_t m, const F32LhsGroup *lhs,
                                   KBlock rhs, size_t first_vector, size_t vector_count) {
    AccumulatorRow sums[MR_F32];
    UNROLL for (size_t i = 0; i < m; i++) UNROLL for (size_t j = 0; j < vector_count; j++)
        sums[i][j] = rhs.first_group ? accumulators[i][first_vector + j] : broadcast_float(0);
    const float *weights = (const float *)rhs.weights + first_vector * LANES;
    lhs += rhs.first_group;
    for (const F32LhsGroup *end = lhs + rhs.group_count; lhs < end; lhs++) {
        UNROLL for (size_t k = 0; k < F32_GROUP_SIZE; k += LANES) {
            FloatVector lhs_vectors[MR_F32];
            UNROLL for (size_t i = 0; i < m; i++) lhs_vectors[i] = load_floats(&lhs->values[i][k]);
            UNROLL for (size_t lane = 0; lane < LANES; lane++) {
                FloatVector rhs_vectors[NR_VECTORS];
                UNROLL for (size_t j = 0; j < vector_count; j++)
                    rhs_vectors[j] = load_floats(weights + (k + lane) * NR + j * LANES);
                UNROLL for (size_t i = 0; i < m; i++)
                    UNROLL for (size_t j = 0; j < vector_count; j++)
                        EMIT_WITH_LANE("fmla %0.4s, %1.4s, %2.s[", lane, "+w"(sums[i][j]),
                                       "w"(rhs_vectors[j]), "w"(lhs_vectors[i]))
            }
        }
        weights += F32_GROUP_SIZE * NR;
    }
    UNROLL for (size_t i = 0; i < m; i++) UNROLL for (size_t j = 0; j < vector_count; j++)
        accumulators[i][first_vector + j] = sums[i][j];
}

/* See microkernel_f32.h. A tile that exceeds the registers is computed in two halves. The weights
 * are read sequentially, so prefetching is left to the hardware. */
INLINE void gemm_f32_microkernel(AccumulatorRow *accumulators, size_t m, const F32LhsGroup *lhs,
                                 KBlock rhs, Prefetcher *prefetcher) {
    const size_t vector_count = m * NR_VECTORS <= F32_SUM_REGISTERS ? NR_VECTORS : NR_VECTORS / 2;
    for (size_t first = hide_value(0); first < NR_VECTORS; first += vector_count)
        accumulate_f32_columns(accumulators, m, lhs, rhs, first, vector_count);
}
