/* Vector types of LANES elements, and the operations on them that need only the vector extensions
 * of GCC and Clang. The instruction set's header defines LANES and then includes this file. */
#pragma once

#include <math.h>
#include <string.h>

#include "kernels.h"

/* Tile sizes are compile-time constants; inlining and unrolling then keep the tile in registers. */
#if defined(GPIQA_FAST_BUILD) /* for tests: unrolled, instrumented code takes minutes to compile */
#define INLINE static inline
#define UNROLL
#elif defined(__clang__)
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#endif

/* Expand `call(count)` with `count`, which is in [1, max_count], as a compile-time constant. */
#define MAX_SPECIALIZED_COUNT 12
#define SPECIALIZE_CASE(count, max_count, call)                             \
    case count:                                                             \
        if (count <= (max_count)) call((count <= (max_count) ? count : 1)); \
        break;
#define SPECIALIZE(count, max_count, call)                                        \
    switch (count) {                                                              \
        SPECIALIZE_CASE(1, max_count, call) SPECIALIZE_CASE(2, max_count, call)   \
        SPECIALIZE_CASE(3, max_count, call) SPECIALIZE_CASE(4, max_count, call)   \
        SPECIALIZE_CASE(5, max_count, call) SPECIALIZE_CASE(6, max_count, call)   \
        SPECIALIZE_CASE(7, max_count, call) SPECIALIZE_CASE(8, max_count, call)   \
        SPECIALIZE_CASE(9, max_count, call) SPECIALIZE_CASE(10, max_count, call)  \
        SPECIALIZE_CASE(11, max_count, call) SPECIALIZE_CASE(12, max_count, call) \
    }

typedef float FloatVector __attribute__((vector_size(LANES * 4)));
typedef int32_t IntVector __attribute__((vector_size(LANES * 4)));
typedef uint32_t UintVector __attribute__((vector_size(LANES * 4)));
typedef uint8_t ByteVector __attribute__((vector_size(LANES * 4)));
typedef int8_t Int8x16 __attribute__((vector_size(16)));

INLINE FloatVector load_floats(const float *source) {
    FloatVector x;
    memcpy(&x, source, sizeof x);
    return x;
}

INLINE UintVector load_uints(const uint32_t *source) {
    UintVector x;
    memcpy(&x, source, sizeof x);
    return x;
}

/* A load_tail for instruction sets that have no masked load. */
INLINE FloatVector load_tail_scalar(const float *source, size_t count, float padding) {
    float lanes[LANES];
    for (size_t i = 0; i < LANES; i++) lanes[i] = i < count ? source[i] : padding;
    return load_floats(lanes);
}

INLINE void store_floats(float *destination, FloatVector x) { memcpy(destination, &x, sizeof x); }

/* Store the first min(count, LANES) lanes of `x`. */
INLINE void store_partial(float *destination, FloatVector x, size_t count) {
    if (count >= LANES) {
        store_floats(destination, x);
        return;
    }
    float lanes[LANES];
    store_floats(lanes, x);
    memcpy(destination, lanes, count * sizeof(float));
}

INLINE FloatVector broadcast_float(float x) { return x - (FloatVector){0}; }
INLINE IntVector broadcast_int(int32_t x) { return x + (IntVector){0}; }

INLINE FloatVector convert_to_floats(IntVector x) {
    return __builtin_convertvector(x, FloatVector);
}

/* Integer addition on the vector type that REDUCE_LANES takes. */
INLINE FloatVector add_as_uints(FloatVector a, FloatVector b) {
    return (FloatVector)((UintVector)a + (UintVector)b);
}

INLINE FloatVector blend_floats(IntVector mask, FloatVector if_true, FloatVector if_false) {
    return (FloatVector)((mask & (IntVector)if_true) | (~mask & (IntVector)if_false));
}

/* Return a mask that selects the first `count` lanes. */
INLINE IntVector make_prefix_mask(size_t count) {
    static const uint32_t lane_indices[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (IntVector)load_uints(lane_indices) < broadcast_int((int32_t)min_size(count, LANES));
}
