/* The intrinsics that isa/avx512vnni.h calls, in plain C, for a CPU without AVX-512. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#define VECTOR(type, byte_count) type __attribute__((vector_size(byte_count)))
typedef VECTOR(float, 64) __m512;
typedef VECTOR(int32_t, 64) __m512i;
typedef VECTOR(_Float16, 32) __m256i;
typedef VECTOR(uint8_t, 16) __m128i;
typedef uint16_t __mmask16;
#define _MM_FROUND_TO_NEAREST_INT 0

/* Define `function`, whose result has `lane_value` in each lane `i`. */
#define DEFINE_LANEWISE(type, function, lane_value) \
    static inline type function {                   \
        type result;                                \
        for (int i = 0; i < 16; i++) result[i] = lane_value; \
        return result;                              \
    }

DEFINE_LANEWISE(__m512, _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c), fmaf(a[i], b[i], c[i]))
DEFINE_LANEWISE(__m512, _mm512_max_ps(__m512 a, __m512 b), a[i] > b[i] ? a[i] : b[i])
DEFINE_LANEWISE(__m512, _mm512_min_ps(__m512 a, __m512 b), a[i] < b[i] ? a[i] : b[i])
DEFINE_LANEWISE(__m512, _mm512_sqrt_ps(__m512 a), sqrtf(a[i]))
DEFINE_LANEWISE(__m512, _mm512_cvtph_ps(__m256i a), a[i])
DEFINE_LANEWISE(__m256i, _mm512_cvtps_ph(__m512 a, int rounding), a[i])
DEFINE_LANEWISE(__m512, _mm512_permute_ps(__m512 a, int order),
                a[i / 4 * 4 + (order >> i % 4 * 2 & 3)])
DEFINE_LANEWISE(__m512, _mm512_shuffle_f32x4(__m512 a, __m512 b, int order),
                (i < 8 ? a : b)[(order >> i / 4 * 2 & 3) * 4 + i % 4])
DEFINE_LANEWISE(__m512, _mm512_mask_loadu_ps(__m512 a, __mmask16 mask, const float *source),
                mask >> i & 1 ? source[i] : a[i])
DEFINE_LANEWISE(__m512i, _mm512_max_epi32(__m512i a, __m512i b), a[i] > b[i] ? a[i] : b[i])
DEFINE_LANEWISE(__m512i, _mm512_min_epi32(__m512i a, __m512i b), a[i] < b[i] ? a[i] : b[i])
DEFINE_LANEWISE(__m512i, _mm512_cvtps_epi32(__m512 a), lrintf(a[i]))
DEFINE_LANEWISE(__m512i, _mm512_cvtepu8_epi32(__m128i a), a[i])
DEFINE_LANEWISE(__m128i, _mm512_cvtepi32_epi8(__m512i a), a[i])
DEFINE_LANEWISE(__m512i, _mm512_madd_epi16(__m512i a, __m512i b),
                (int16_t)a[i] * (int16_t)b[i] + (a[i] >> 16) * (b[i] >> 16))
DEFINE_LANEWISE(__m128i, _mm_shuffle_epi8(__m128i a, __m128i order),
                order[i] & 0x80 ? 0 : a[order[i] & 15])
