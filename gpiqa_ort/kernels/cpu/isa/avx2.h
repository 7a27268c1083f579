/* AVX2 with FMA. vpmaddubsw and vpmaddwd compute the int8 dot product. */
#pragma once

#include "common/x86_256.h"

#define HAS_TUNED_GEMM 1
#define MR_F32 6
#define MR_INT8 6 /* spills the float sums, which is faster than a tile with fewer rows */
#define NR 16
#define KR 4
#define ATTENTION_MR 6
#define ATTENTION_NR 16
#define INT8_WEIGHT_OFFSET 128
#define UNPACK_INT8 0
#define SUM_BY_PARTS 0
#define CENTER_INT4 1
#define WIDEN_INT8 1

/* Stops GCC from computing all products first and spilling them. */
#define PIN_TO_REGISTER(x) __asm__("" : "+x"(x))

/* int4 products accumulate as int16 until finish_dot. They may wrap around, but end within
 * 8 * 2 * 15 * 128. vpmaddubsw never saturates, because 2 * 128 * 127 fits in int16. */
INLINE IntVector accumulate_dot(IntVector sum, UintVector weights, IntVector activations,
                                bool is_int4) {
    __m256i lhs = (__m256i)activations;
    if (is_int4) {
        __m256i pair_sums = _mm256_maddubs_epi16((__m256i)weights, lhs);
        sum = (IntVector)_mm256_add_epi16((__m256i)sum, pair_sums);
    } else {
        __m256i signed_weights = (__m256i)(weights ^ 0x80808080u);
        __m256i pair_sums = _mm256_maddubs_epi16(_mm256_abs_epi8(signed_weights),
                                                 _mm256_sign_epi8(lhs, signed_weights));
        sum += (IntVector)_mm256_madd_epi16(pair_sums, _mm256_set1_epi16(1));
    }
    PIN_TO_REGISTER(sum);
    return sum;
}

#define begin_dot(correction, is_int4) ((is_int4) ? broadcast_int(0) : (correction))
#define finish_dot(sum, correction, is_int4)                                                       \
    ((is_int4) ? (correction) + (IntVector)_mm256_madd_epi16((__m256i)(sum), _mm256_set1_epi16(1)) \
               : (sum))

#include "avx2_winograd.h"
#include "common/microkernel_f32.h"
#include "common/microkernel_int8.h"
