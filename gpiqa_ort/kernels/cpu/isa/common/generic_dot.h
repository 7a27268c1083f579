/* The plain-C int8 dot product that microkernel_int8.h specifies. */
#pragma once

#include "../../simd.h"

#define INT8_WEIGHT_OFFSET 0
#define UNPACK_INT8 0
#define CENTER_INT4 1
#define WIDEN_INT8 0
#define SUM_BY_PARTS 0
#define begin_dot(correction, is_int4) (correction)
#define finish_dot(sum, correction, is_int4) (sum)

/* Not force-inlined, which keeps the compile time of the unrolled microkernel low. */
static __attribute__((noinline, unused)) IntVector
accumulate_dot(IntVector sum, UintVector weights, IntVector activations, bool is_int4) {
    for (size_t lane = 0; lane < LANES; lane++)
        for (size_t shift = 0; shift < 32; shift += 8)
            sum[lane] += (uint8_t)(weights[lane] >> shift) * (int8_t)(activations[lane] >> shift);
    return sum;
}
