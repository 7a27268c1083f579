/* AVX-VNNI. The 256-bit, VEX-encoded vpdpbusd computes the int8 dot product. */
#pragma once

#include "common/x86_256.h"

#define HAS_TUNED_GEMM 1
#define MR_F32 6
#define MR_INT8 6 /* spills the float sums, which is faster than a tile with fewer rows */
#define NR 16
#define KR 4
#define ATTENTION_MR 6
#define ATTENTION_NR 16
#define INT8_WEIGHT_OFFSET 0
#define UNPACK_INT8 0
#define SUM_BY_PARTS 0
#define CENTER_INT4 1
#define WIDEN_INT8 0

/* Inline assembly, because with the intrinsic GCC copies `sum` to another register and back. */
INLINE IntVector accumulate_dot(IntVector sum, UintVector weights, IntVector activations,
                                bool is_int4) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(activations));
    return sum;
}

#define begin_dot(correction, is_int4) (correction)
#define finish_dot(sum, correction, is_int4) (sum)

#include "common/microkernel_f32.h"
#include "common/microkernel_int8.h"
