/* AVX-512 F, BW, VL, DQ and VNNI. The 512-bit vpdpbusd computes the int8 dot product. */
#pragma once

#define LANES 16
#define INTRINSIC(name) _mm512_##name
#define IntRegister __m512i
#define HalfRegister __m256i
#define REDUCE_128_BIT_BLOCKS(x, combine)             \
    x = combine(x, _mm512_shuffle_f32x4(x, x, 0x4e)); \
    x = combine(x, _mm512_shuffle_f32x4(x, x, 0xb1))
#include "common/x86.h"

#define HAS_TUNED_GEMM 1
#define MR_F32 12
#define MR_INT8 6
#define NR 32
#define KR 4
#define ATTENTION_MR 6
#define ATTENTION_NR 64
#define INT8_WEIGHT_OFFSET 0
#define UNPACK_INT8 0
#define SUM_BY_PARTS 0
#define CENTER_INT4 1
#define WIDEN_INT8 0

INLINE FloatVector load_tail(const float *source, size_t count, float padding) {
    return _mm512_mask_loadu_ps(broadcast_float(padding), (__mmask16)((1u << count) - 1), source);
}

INLINE Int8x16 narrow_to_int8s(const IntVector values[16 / LANES]) {
    return (Int8x16)_mm512_cvtepi32_epi8((__m512i)values[0]);
}

/* Inline assembly, because with the intrinsic GCC copies `sum` to another register and back. */
INLINE IntVector accumulate_dot(IntVector sum, UintVector weights, IntVector activations,
                                bool is_int4) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(activations));
    return sum;
}

#define begin_dot(correction, is_int4) (correction)
#define finish_dot(sum, correction, is_int4) (sum)

#include "common/microkernel_f32.h"
#include "common/microkernel_int8.h"
