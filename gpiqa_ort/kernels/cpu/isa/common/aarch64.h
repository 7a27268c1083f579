/* The vector operations of generic.h in NEON, and the tile sizes that all AArch64 CPUs share. */
#pragma once

#include <arm_neon.h>

#define LANES 4
#include "../../simd.h"

#define HAS_TUNED_GEMM 1
#define CENTER_INT4 0
#define WIDEN_INT8 0
#define MR_F32 8
#define NR 16
#define KR 4
#define ATTENTION_MR 6
#define ATTENTION_NR 16
#define INT8_WEIGHT_OFFSET 128 /* both factors of a NEON product are signed */

/* Emit `instruction`, which ends in an open bracket, with the index `lane`. The index must
 * be a literal, so unrolling selects one case. The microkernels use inline assembly, because with
 * intrinsics GCC adds one register copy for every six products. */
#define EMIT_WITH_LANE(instruction, lane, output, ...)                    \
    switch (lane) {                                                       \
    case 0: __asm__(instruction "0]" : output : __VA_ARGS__); break;      \
    case 1: __asm__(instruction "1]" : output : __VA_ARGS__); break;      \
    case 2: __asm__(instruction "2]" : output : __VA_ARGS__); break;      \
    default: __asm__(instruction "3]" : output : __VA_ARGS__);           \
    }

/* Hide `value` from the optimizer, so that it neither peels a loop nor vectorizes the value. */
INLINE size_t hide_value(size_t value) {
    __asm__("" : "+r"(value));
    return value;
}

INLINE FloatVector multiply_add(FloatVector a, FloatVector b, FloatVector c) {
    return vfmaq_f32(c, a, b);
}

/* Not fmax and fmin, which return NaN if either operand is NaN. */
INLINE FloatVector max_floats(FloatVector a, FloatVector b) {
    return vbslq_f32(vcgtq_f32(a, b), a, b);
}

INLINE FloatVector min_floats(FloatVector a, FloatVector b) {
    return vbslq_f32(vcltq_f32(a, b), a, b);
}

INLINE FloatVector sqrt_floats(FloatVector x) { return vsqrtq_f32(x); }

#define load_tail load_tail_scalar

INLINE FloatVector load_halves(const uint16_t *source) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source)));
}

INLINE void store_halves(uint16_t *destination, FloatVector x) {
    vst1_u16(destination, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

#define REDUCE_LANES(x, combine)        \
    x = combine(x, vextq_f32(x, x, 2)); \
    x = combine(x, vrev64q_f32(x))

INLINE IntVector max_ints(IntVector a, IntVector b) { return vmaxq_s32(a, b); }
INLINE IntVector min_ints(IntVector a, IntVector b) { return vminq_s32(a, b); }
INLINE IntVector round_to_ints(FloatVector x) { return vcvtnq_s32_f32(x); }

INLINE IntVector load_uint8s(const uint8_t *source) {
    uint32_t bytes;
    memcpy(&bytes, source, sizeof bytes);
    return (IntVector)vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(bytes)))));
}

INLINE IntVector multiply_int16s(IntVector a, IntVector b) {
    return vmull_s16(vmovn_s32(a), vmovn_s32(b));
}

INLINE Int8x16 narrow_to_int8s(const IntVector values[16 / LANES]) {
    return vuzp1q_s8((int8x16_t)vuzp1q_s16((int16x8_t)values[0], (int16x8_t)values[1]),
                     (int8x16_t)vuzp1q_s16((int16x8_t)values[2], (int16x8_t)values[3]));
}

INLINE Int8x16 shuffle_bytes(Int8x16 bytes, Int8x16 order) {
    return vqtbl1q_s8(bytes, (uint8x16_t)order);
}
