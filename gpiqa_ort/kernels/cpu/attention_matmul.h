/* The microkernel of both attention matmuls: a few float rows times a part of the KV cache. */
#pragma once

#include "simd_math.h"

#define ATTENTION_VECTORS (ATTENTION_NR / LANES)
/* A tile with half the rows is wider, so that it has enough sums to hide the latency of an FMA. */
#define WIDE_TILE_VECTORS (ATTENTION_VECTORS > 4 ? ATTENTION_VECTORS : 4)
#define TILE_VECTORS(m) (2 * (m) <= ATTENTION_MR ? WIDE_TILE_VECTORS : ATTENTION_VECTORS)

/* output[i][j] (+)= lhs[i][p] * rhs[p][j], for p from 0 to k - 1 in order. j indexes vectors. */
typedef struct {
    size_t m, k, vector_count; /* m is at most ATTENTION_MR */
    bool is_fp16, accumulates;
    const float *lhs;
    size_t lhs_stride;
    const void *rhs; /* floats, or halves if `is_fp16`; its strides are in elements */
    size_t rhs_k_stride, rhs_vector_stride;
    /* Unless NULL, the start of a sequential prefetch of as many bytes as `rhs` has. */
    const void *prefetch_source;
    float *output;
    size_t output_stride;
} CacheMatmul;

/* Return the address of element `index` of `cache`. */
INLINE void *offset_cache(const void *cache, size_t index, bool is_fp16) {
    return (char *)cache + index * get_cache_element_size(is_fp16);
}

INLINE FloatVector load_cached(const void *cache, size_t index, bool is_fp16) {
    const void *source = offset_cache(cache, index, is_fp16);
    return is_fp16 ? load_halves(source) : load_floats(source);
}

/* `m`, `vector_count` and `is_fp16` must be compile-time constants. */
INLINE void multiply_cache_tile(const CacheMatmul *matmul, size_t first_vector, size_t m,
                                size_t vector_count, bool is_fp16) {
    const size_t lhs_stride = matmul->lhs_stride, output_stride = matmul->output_stride;
    const size_t vector_stride = matmul->rhs_vector_stride;
    const void *rhs = offset_cache(matmul->rhs, first_vector * vector_stride, is_fp16);
    float *output = matmul->output + first_vector * LANES;
    FloatVector sums[ATTENTION_MR][WIDE_TILE_VECTORS];
    if (matmul->accumulates) {
        UNROLL for (size_t i = 0; i < m; i++) UNROLL for (size_t j = 0; j < vector_count; j++)
            sums[i][j] = load_floats(output + i * output_stride + j * LANES);
    } else {
        UNROLL for (size_t i = 0; i < m; i++) UNROLL for (size_t j = 0; j < vector_count; j++)
            sums[i][j] = broadcast_float(0);
    }
    const size_t vector_bytes = LANES * get_cache_element_size(is_fp16);
    uintptr_t prefetch_address = (uintptr_t)matmul->prefetch_source;
    if (prefetch_address) prefetch_address += first_vector * matmul->k * vector_bytes;
    for (const float *lhs = matmul->lhs, *lhs_end = lhs + matmul->k; lhs < lhs_end; lhs++) {
        if (prefetch_address) {
            UNROLL for (size_t offset = 0; offset < vector_count * vector_bytes;
                        offset += CACHE_LINE_BYTES)
                __builtin_prefetch((const void *)(prefetch_address + offset));
            prefetch_address += vector_count * vector_bytes;
        }
        /* Only the operand with fewer vectors stays in registers. */
        if (m < vector_count) {
            FloatVector lhs_vectors[ATTENTION_MR];
            UNROLL for (size_t i = 0; i < m; i++)
                lhs_vectors[i] = broadcast_float(lhs[i * lhs_stride]);
            UNROLL for (size_t j = 0; j < vector_count; j++) {
                const FloatVector rhs_vector = load_cached(rhs, j * vector_stride, is_fp16);
                UNROLL for (size_t i = 0; i < m; i++)
                    sums[i][j] = multiply_add(lhs_vectors[i], rhs_vector, sums[i][j]);
            }
        } else {
            FloatVector rhs_vectors[WIDE_TILE_VECTORS];
            UNROLL for (size_t j = 0; j < vector_count; j++)
                rhs_vectors[j] = load_cached(rhs, j * vector_stride, is_fp16);
            UNROLL for (size_t i = 0; i < m; i++) {
                const FloatVector lhs_vector = broadcast_float(lhs[i * lhs_stride]);
                UNROLL for (size_t j = 0; j < vector_count; j++)
                    sums[i][j] = multiply_add(lhs_vector, rhs_vectors[j], sums[i][j]);
            }
        }
        rhs = offset_cache(rhs, matmul->rhs_k_stride, is_fp16);
    }
    UNROLL for (size_t i = 0; i < m; i++) UNROLL for (size_t j = 0; j < vector_count; j++)
        store_floats(output + i * output_stride + j * LANES, sums[i][j]);
}

INLINE void multiply_cache_rows(const CacheMatmul *matmul, size_t m, bool is_fp16) {
    for (size_t vector = 0; vector < matmul->vector_count; vector += TILE_VECTORS(m)) {
#define CALL(count) multiply_cache_tile(matmul, vector, m, count, is_fp16)
        SPECIALIZE(min_size(matmul->vector_count - vector, TILE_VECTORS(m)), TILE_VECTORS(m), CALL)
#undef CALL
    }
}

/* Not inlined: one copy of each specialization keeps the compile time short. */
static __attribute__((noinline)) void multiply_cache(const CacheMatmul *matmul) {
#define CALL(m) \
    (matmul->is_fp16 ? multiply_cache_rows(matmul, m, true) : multiply_cache_rows(matmul, m, false))
    SPECIALIZE(matmul->m, ATTENTION_MR, CALL)
#undef CALL
}
