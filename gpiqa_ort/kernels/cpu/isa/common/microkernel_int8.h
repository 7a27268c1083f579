/* The int8 microkernel and its LHS layout, for instruction sets whose dot product sums four byte
 * products per 32-bit lane. In addition to the items in isa.h, it requires:
 *
 *   accumulate_dot(sum, weights, activations, is_int4)
 *       Per lane, add the dot product of 4 unsigned weights and 4 signed activations to `sum`.
 *       If `is_int4`, no weight exceeds 15; otherwise subtract INT8_WEIGHT_OFFSET from each.
 *       With CENTER_INT4, the operands may also be swapped: activations + 128, and signed weights.
 *   begin_dot(correction, is_int4), finish_dot(sum, correction, is_int4)
 *       Enclose at most 8 calls of accumulate_dot. finish_dot returns their int32 sum + correction.
 *       With CENTER_INT4, the sum may instead start from another result of accumulate_dot.
 *   multiply_int16s
 *       See generic.h. */
#pragma once

#include "../../gemm_operands.h"

_Static_assert(KR == 4, "this microkernel reads one 32-bit word per column and dot product");

/* Store 16 quantized activations of `row`, starting at `k_offset` in the K group. */
INLINE void pack_lhs_int8(Int8LhsGroup *lhs, size_t row, size_t k_offset, Int8x16 bytes) {
    memcpy(&lhs->values[row][k_offset / KR], &bytes, sizeof bytes);
}

#if CENTER_INT4
/* Unpack 4-bit weights to signed bytes less their zero point, for LHS_UINT8. Each K group starts
 * with a row of initial sums that cancel the 128 in the activations, so the microkernel's cost does
 * not depend on whether there are zero points. */
static inline void center_int4(void *unpacked, const KBlock *rhs) {
    UintVector *output = unpacked;
    const uint32_t *weights = rhs->weights;
    for (size_t group = 0; group < rhs->group_count; group++) {
        UNROLL for (size_t j = 0; j < NR_VECTORS; j++) {
            const ByteVector zero_points =
                (ByteVector)((UintVector)load_zero_points(rhs, group, j, 4) * 0x01010101);
            ByteVector negated_sum = {0}; /* at most 8 * 15 in magnitude */
            UNROLL for (size_t step = 0; step < INT8_GROUP_SIZE / KR; step++) {
                const UintVector packed = load_uints(weights + step / 2 * NR + j * LANES);
                const ByteVector centered =
                    (ByteVector)(packed >> (step % 2 * 4) & 0x0f0f0f0f) - zero_points;
                output[(1 + step) * NR_VECTORS + j] = (UintVector)centered;
                negated_sum -= centered;
            }
            output[j] = (UintVector)accumulate_dot(broadcast_int(0), (UintVector){0} + 0x80808080u,
                                                   (IntVector)negated_sum, true);
        }
        weights += INT8_GROUP_SIZE / 8 * NR;
        output += (1 + INT8_GROUP_SIZE / KR) * NR_VECTORS;
    }
}
#endif

/* Accumulate 16 values of k, starting at `k_offset` in the K group. Return the next weights. */
INLINE const uint32_t *accumulate_k16(IntVector dots[][NR_VECTORS], size_t m,
                                      const Int8LhsGroup *lhs, size_t k_offset,
                                      const uint32_t *weights, WeightFormat format) {
    UNROLL for (size_t step = 0; step < 16 / KR; step++) {
        UintVector rhs_vectors[NR_VECTORS];
        UNROLL for (size_t j = 0; j < NR_VECTORS; j++) {
            if (format == WEIGHTS_INT4) {
                UintVector packed = load_uints(weights + step / 2 * NR + j * LANES);
                rhs_vectors[j] = packed >> (step % 2 * 4) & 0x0f0f0f0f;
            } else {
                rhs_vectors[j] = load_uints(weights + step * NR + j * LANES);
            }
        }
        UNROLL for (size_t i = 0; i < m; i++) {
            IntVector lhs_vector = broadcast_int(lhs->values[i][k_offset / KR + step]);
            UNROLL for (size_t j = 0; j < NR_VECTORS; j++)
                dots[i][j] =
                    IS_CENTERED(format)
                        ? accumulate_dot(dots[i][j], (UintVector)lhs_vector,
                                         (IntVector)rhs_vectors[j], true)
                        : accumulate_dot(dots[i][j], rhs_vectors[j], lhs_vector,
                                         format != WEIGHTS_INT8);
        }
    }
    return weights + (format == WEIGHTS_INT4 ? 2 : 4) * NR;
}

INLINE void accumulate_groups(AccumulatorRow *accumulators, size_t m, const Int8LhsGroup *lhs,
                              KBlock rhs, Prefetcher *prefetcher, WeightFormat format,
                              Int8Scheme scheme, bool has_full_groups) {
    AccumulatorRow sums[MR_INT8];
    UNROLL for (size_t i = 0; i < m; i++) UNROLL for (size_t j = 0; j < NR_VECTORS; j++)
        sums[i][j] = rhs.first_group ? accumulators[i][j] : broadcast_float(0);

    Prefetcher local_prefetcher = *prefetcher;
    const uint32_t *weights = rhs.weights;
    lhs += rhs.first_group;
    for (size_t group = rhs.first_group; group < rhs.first_group + rhs.group_count;
         group++, lhs++) {
        const size_t block_offset = (group >> rhs.block_shift) * NR;
        prefetch_next_lines(&local_prefetcher);
        IntVector dots[MR_INT8][NR_VECTORS], corrections[MR_INT8][NR_VECTORS];
        UNROLL for (size_t j = 0; j < NR_VECTORS; j++) UNROLL for (size_t i = 0; i < m; i++) {
            if (IS_CENTERED(format)) {
                corrections[i][j] = broadcast_int(0);
                dots[i][j] = (IntVector)load_uints(weights + j * LANES);
                continue;
            }
            corrections[i][j] = broadcast_int(lhs->corrections[i]);
            if (scheme == PER_BLOCK_WITH_ZERO_POINTS) {
                IntVector zero_points = load_uint8s(rhs.zero_points + block_offset + j * LANES);
                if (format == WEIGHTS_INT8) zero_points -= INT8_WEIGHT_OFFSET;
                corrections[i][j] = multiply_int16s(zero_points, corrections[i][j]);
            }
            dots[i][j] = begin_dot(corrections[i][j], format != WEIGHTS_INT8);
        }
        if (IS_CENTERED(format)) weights += NR;
        weights = accumulate_k16(dots, m, lhs, 0, weights, format);
        if (has_full_groups) weights = accumulate_k16(dots, m, lhs, 16, weights, format);
        UNROLL for (size_t i = 0; i < m; i++) UNROLL for (size_t j = 0; j < NR_VECTORS; j++) {
            FloatVector scale = load_scales(rhs.scales + block_offset + j * LANES, scheme);
            if (scheme != PER_ROW) scale *= lhs->scales[i];
            IntVector dot = finish_dot(dots[i][j], corrections[i][j], format != WEIGHTS_INT8);
            sums[i][j] = multiply_add(convert_to_floats(dot), scale, sums[i][j]);
        }
    }
    *prefetcher = local_prefetcher;

    UNROLL for (size_t i = 0; i < m; i++) UNROLL for (size_t j = 0; j < NR_VECTORS; j++)
        accumulators[i][j] = sums[i][j];
}

/* Accumulate one K block into an m x NR tile. `m`, `format` and `scheme` must be compile-time
 * constants. Each group size has its own loop, because a branch within a group causes spills. */
INLINE void gemm_int8_microkernel(AccumulatorRow *accumulators, size_t m, const Int8LhsGroup *lhs,
                                  KBlock rhs, Prefetcher *prefetcher, WeightFormat format,
                                  Int8Scheme scheme) {
    if (IS_CENTERED(format) || scheme == PER_ROW || rhs.has_full_groups)
        accumulate_groups(accumulators, m, lhs, rhs, prefetcher, format, scheme, true);
    else
        accumulate_groups(accumulators, m, lhs, rhs, prefetcher, format, scheme, false);
}
