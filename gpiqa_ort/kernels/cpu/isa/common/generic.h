/* Plain-C vector operations on 4 lanes. They specify what other instruction sets must compute. */
#pragma once

#define LANES 4
#include "../../simd.h"

/* Both return `b` in lanes where either operand is NaN. */
INLINE FloatVector max_floats(FloatVector a, FloatVector b) { return blend_floats(a > b, a, b); }
INLINE FloatVector min_floats(FloatVector a, FloatVector b) { return blend_floats(a < b, a, b); }

INLINE FloatVector sqrt_floats(FloatVector x) {
    for (size_t i = 0; i < LANES; i++) x[i] = sqrtf(x[i]);
    return x;
}

/* Load `count` floats, where count < LANES, and fill the other lanes with `padding`. */
#define load_tail load_tail_scalar

/* Load LANES IEEE half-precision values, and widen them exactly. */
INLINE FloatVector load_halves(const uint16_t *source) {
    const UintVector halves = {source[0], source[1], source[2], source[3]};
    const IntVector magnitude = (IntVector)(halves & 0x7fff);
    const IntVector normal = (magnitude << 13) + ((127 - 15) << 23);
    const FloatVector x =
        blend_floats(magnitude < 0x0400, convert_to_floats(magnitude) * 0x1p-24f,
                     (FloatVector)(normal | ((magnitude >= 0x7c00) & 0x7f800000)));
    return (FloatVector)((UintVector)x | (halves & 0x8000) << 16);
}

/* Round to half precision, ties to even, and store. Overflow gives infinity, and NaN stays NaN. */
INLINE void store_halves(uint16_t *destination, FloatVector x) {
    for (size_t i = 0; i < LANES; i++) {
        const uint32_t bits = ((UintVector)x)[i], magnitude = bits & INT32_MAX;
        const float absolute = fabsf(x[i]);
        uint32_t half = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
        if (absolute < 0x1p-14f) half = (uint32_t)lrintf(absolute * 0x1p24f);
        if (!(absolute < 65520)) half = isnan(absolute) ? 0x7e00 : 0x7c00;
        destination[i] = (uint16_t)(half | (bits >> 16 & 0x8000));
    }
}

/* Reduce the lanes of `x` pairwise with `combine`, and leave the result in every lane. */
#define REDUCE_LANES(x, combine)                             \
    x = combine(x, ((FloatVector){x[2], x[3], x[0], x[1]})); \
    x = combine(x, ((FloatVector){x[1], x[0], x[3], x[2]}))

INLINE IntVector max_ints(IntVector a, IntVector b) {
    return (IntVector)blend_floats(a > b, (FloatVector)a, (FloatVector)b);
}

INLINE IntVector min_ints(IntVector a, IntVector b) {
    return (IntVector)blend_floats(a < b, (FloatVector)a, (FloatVector)b);
}

/* Round to nearest, ties to even. The result for NaN is unspecified. */
INLINE IntVector round_to_ints(FloatVector x) {
    IntVector rounded = {0};
    for (size_t i = 0; i < LANES; i++) rounded[i] = (int32_t)lrintf(x[i]);
    return rounded;
}

/* Load LANES bytes and zero-extend them. */
INLINE IntVector load_uint8s(const uint8_t *source) {
    return (IntVector){source[0], source[1], source[2], source[3]};
}

/* Multiply the signed low 16 bits of each lane. The high 16 bits of `b` must be 0. */
INLINE IntVector multiply_int16s(IntVector a, IntVector b) {
    for (size_t i = 0; i < LANES; i++) a[i] = (int16_t)a[i] * (int16_t)b[i];
    return a;
}

/* Convert 16 values in [-128, 127] to bytes. */
INLINE Int8x16 narrow_to_int8s(const IntVector values[16 / LANES]) {
    Int8x16 bytes = {0};
    for (size_t i = 0; i < 16; i++) bytes[i] = (int8_t)values[i / LANES][i % LANES];
    return bytes;
}

INLINE Int8x16 shuffle_bytes(Int8x16 bytes, Int8x16 order) {
    Int8x16 shuffled = {0};
    for (size_t i = 0; i < 16; i++) shuffled[i] = bytes[order[i]];
    return shuffled;
}
