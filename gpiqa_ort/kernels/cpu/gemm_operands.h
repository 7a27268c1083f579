/* The operands that the GEMM driver passes to the microkernels. The LHS is the activations and the
 * RHS is the weights. Requires MR_F32, MR_INT8 and NR. */
#pragma once

#include "simd.h"

#define NR_VECTORS (NR / LANES)
#define WORDS_PER_CACHE_LINE (CACHE_LINE_BYTES / 4)

/* A K group is the range of k that one iteration of a microkernel's main loop covers. */
#define F32_GROUP_SIZE 16
#define INT8_GROUP_SIZE 32 /* or block_size, if that is smaller */

/* The packed LHS of one tile is an array of K groups. */
typedef struct {
    float values[MR_F32][F32_GROUP_SIZE];
} F32LhsGroup;

typedef struct {
    int32_t values[MR_INT8][INT8_GROUP_SIZE / 4]; /* int8, in the layout of pack_lhs_int8 */
    float scales[MR_INT8]; /* not used with PER_ROW */
    /* -zero_point * sum(values). With explicit zero points: -sum(values) in the low 16 bits, which
     * the microkernel multiplies by each column's zero point. */
    int32_t corrections[MR_INT8];
} Int8LhsGroup;

typedef struct {
    int32_t values[MR_INT8][INT8_GROUP_SIZE / 2]; /* int16 */
    float scales[MR_INT8];
    int32_t corrections[MR_INT8];
} Int16LhsGroup;

/* Consecutive K groups of one weight panel, sized to fit the L1 cache. With SUM_BY_PARTS and
 * PER_ROW, `scales` has a row of differences per group from first_group, and unpacked weights are
 * less 8. */
typedef struct {
    const uint32_t *weights;    /* starts at first_group */
    const float *scales;        /* starts at the panel's first quantization block */
    const uint8_t *zero_points; /* indexed like scales, or NULL */
    size_t first_group, group_count;
    size_t block_shift;   /* group index >> block_shift is the quantization block's index */
    bool has_full_groups; /* an int8 K group has INT8_GROUP_SIZE values rather than 16 */
} KBlock;

/* Return the offset in `scales` and `zero_points` of K group `first_group` + `group`. */
INLINE size_t get_block_offset(const KBlock *rhs, size_t group) {
    return ((rhs->first_group + group) >> rhs->block_shift) * NR;
}

/* Load vector `j` of the zero points of K group `first_group` + `group`. */
INLINE IntVector load_zero_points(const KBlock *rhs, size_t group, size_t j, size_t bits) {
    if (!rhs->zero_points) return broadcast_int(1 << (bits - 1));
    return load_uint8s(rhs->zero_points + get_block_offset(rhs, group) + j * LANES);
}

/* The format of KBlock.weights in an int8 microkernel. */
typedef enum {
    WEIGHTS_INT4,          /* two per byte */
    WEIGHTS_INT4_UNPACKED, /* one per byte; see unpack_int4, or center_int4 if CENTER_INT4 */
    WEIGHTS_INT8,
    WEIGHTS_INT8_UNPACKED, /* less INT8_WEIGHT_OFFSET; only if UNPACK_INT8 */
} WeightFormat;

/* Macros, so that the compiler discards an unreachable microkernel before it inlines it. */
#define IS_INT4_FORMAT(format) ((format) == WEIGHTS_INT4 || (format) == WEIGHTS_INT4_UNPACKED)
#define IS_CENTERED(format) (CENTER_INT4 && (format) == WEIGHTS_INT4_UNPACKED)

/* The factors that an int8 microkernel applies. With PER_ROW, the driver applies each row's. */
typedef enum { PER_BLOCK, PER_BLOCK_WITH_ZERO_POINTS, PER_ROW } Int8Scheme;

/* Load LANES weight scales. They are truncated here rather than in the graph, because the same
 * tensors also run with float activations. */
INLINE FloatVector load_scales(const float *scales, Int8Scheme scheme) {
    const FloatVector x = load_floats(scales);
    return scheme == PER_ROW ? (FloatVector)((UintVector)x & 0xffff0000u) : x;
}

/* One row of an output tile. A microkernel adds to it, or overwrites it if first_group is 0. */
typedef FloatVector AccumulatorRow[NR_VECTORS];

/* Spreads the prefetch of the next K block over the K groups of the current one. */
typedef struct {
    uintptr_t address;
    size_t lines_per_group;
} Prefetcher;

INLINE void prefetch_next_lines(Prefetcher *prefetcher) {
    for (size_t line = 0; line < prefetcher->lines_per_group;
         line++, prefetcher->address += CACHE_LINE_BYTES)
        __builtin_prefetch((const void *)prefetcher->address, 0, 2);
}
