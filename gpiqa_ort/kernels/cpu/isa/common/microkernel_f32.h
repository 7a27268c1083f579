/* The float microkernel, for any instruction set that defines multiply_add and its tile sizes. */
#pragma once

#include "../../gemm_operands.h"

/* Accumulate one K block into an m x NR tile. `m` must be a compile-time constant. */
INLINE void gemm_f32_microkernel(AccumulatorRow *accumulators, size_t m, const F32LhsGroup *lhs,
                                 KBlock rhs, Prefetcher *prefetcher) {
    AccumulatorRow sums[MR_F32];
    UNROLL for (size_t i = 0; i < m; i++) UNROLL for (size_t j = 0; j < NR_VECTORS; j++)
        sums[i][j] = rhs.first_group ? accumulators[i][j] : broadcast_float(0);
    for (size_t group = 0; group < rhs.group_count; group++) {
        const float *weights = (const float *)rhs.weights + group * F32_GROUP_SIZE * NR;
        const float *activations = (const float *)&lhs[rhs.first_group + group];
        prefetch_next_lines(prefetcher);
        _Pragma("GCC unroll 2") for (size_t k = 0; k < F32_GROUP_SIZE; k++) {
            FloatVector rhs_vectors[NR_VECTORS];
            UNROLL for (size_t j = 0; j < NR_VECTORS; j++)
                rhs_vectors[j] = load_floats(weights + k * NR + j * LANES);
            UNROLL for (size_t i = 0; i < m; i++) {
                FloatVector lhs_vector = broadcast_float(activations[i * F32_GROUP_SIZE + k]);
                UNROLL for (size_t j = 0; j < NR_VECTORS; j++)
                    sums[i][j] = multiply_add(lhs_vector, rhs_vectors[j], sums[i][j]);
            }
        }
    }
    UNROLL for (size_t i = 0; i < m; i++) UNROLL for (size_t j = 0; j < NR_VECTORS; j++)
        accumulators[i][j] = sums[i][j];
}
