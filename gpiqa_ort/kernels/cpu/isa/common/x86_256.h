/* The 256-bit vector operations that AVX2 and AVX-VNNI share. */
#pragma once

#define LANES 8
#define INTRINSIC(name) _mm256_##name
#define IntRegister __m256i
#define HalfRegister __m128i
#define REDUCE_128_BIT_BLOCKS(x, combine) x = combine(x, _mm256_permute2f128_ps(x, x, 1))
#include "x86.h"

#define load_tail load_tail_scalar

INLINE Int8x16 narrow_to_int8s(const IntVector values[16 / LANES]) {
    __m256i int16s = _mm256_packs_epi32((__m256i)values[0], (__m256i)values[1]);
    int16s = _mm256_permute4x64_epi64(int16s, 0xd8);
    return (Int8x16)_mm_packs_epi16(_mm256_castsi256_si128(int16s),
                                    _mm256_extracti128_si256(int16s, 1));
}
