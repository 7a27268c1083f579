/* The operations of generic.h whose intrinsics differ between 256 and 512 bits only by prefix.
 * Requires LANES, INTRINSIC(name), IntRegister, HalfRegister and REDUCE_128_BIT_BLOCKS. */
#pragma once

#include <immintrin.h>

#include "../../simd.h"

INLINE FloatVector multiply_add(FloatVector a, FloatVector b, FloatVector c) {
    return INTRINSIC(fmadd_ps)(a, b, c);
}

INLINE FloatVector max_floats(FloatVector a, FloatVector b) { return INTRINSIC(max_ps)(a, b); }
INLINE FloatVector min_floats(FloatVector a, FloatVector b) { return INTRINSIC(min_ps)(a, b); }
INLINE FloatVector sqrt_floats(FloatVector x) { return INTRINSIC(sqrt_ps)(x); }

INLINE FloatVector load_halves(const uint16_t *source) {
    HalfRegister halves;
    memcpy(&halves, source, sizeof halves);
    return INTRINSIC(cvtph_ps)(halves);
}

INLINE void store_halves(uint16_t *destination, FloatVector x) {
    const HalfRegister halves = INTRINSIC(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT);
    memcpy(destination, &halves, sizeof halves);
}

#define REDUCE_LANES(x, combine)                    \
    REDUCE_128_BIT_BLOCKS(x, combine);              \
    x = combine(x, INTRINSIC(permute_ps)(x, 0x4e)); \
    x = combine(x, INTRINSIC(permute_ps)(x, 0xb1))

INLINE IntVector max_ints(IntVector a, IntVector b) {
    return (IntVector)INTRINSIC(max_epi32)((IntRegister)a, (IntRegister)b);
}

INLINE IntVector min_ints(IntVector a, IntVector b) {
    return (IntVector)INTRINSIC(min_epi32)((IntRegister)a, (IntRegister)b);
}

INLINE IntVector round_to_ints(FloatVector x) { return (IntVector)INTRINSIC(cvtps_epi32)(x); }

INLINE IntVector load_uint8s(const uint8_t *source) {
    __m128i bytes = {0};
    memcpy(&bytes, source, LANES);
    return (IntVector)INTRINSIC(cvtepu8_epi32)(bytes);
}

INLINE IntVector multiply_int16s(IntVector a, IntVector b) {
    return (IntVector)INTRINSIC(madd_epi16)((IntRegister)a, (IntRegister)b);
}

INLINE Int8x16 shuffle_bytes(Int8x16 bytes, Int8x16 order) {
    return (Int8x16)_mm_shuffle_epi8((__m128i)bytes, (__m128i)order);
}
