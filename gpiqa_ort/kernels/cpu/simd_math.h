/* Partial loads, reductions and elementary functions, built on the operations that isa.h lists. */
#pragma once

#include "isa.h"

/* Load min(count, LANES) floats, and fill the other lanes with `padding`. */
INLINE FloatVector load_partial(const float *source, size_t count, float padding) {
    if (count >= LANES) return load_floats(source);
    return load_tail(source, count, padding);
}

INLINE FloatVector round_to_fp16(FloatVector x) {
    uint16_t halves[LANES];
    store_halves(halves, x);
    return load_halves(halves);
}

INLINE FloatVector add_floats(FloatVector a, FloatVector b) { return a + b; }

INLINE float reduce_sum(FloatVector x) {
    REDUCE_LANES(x, add_floats);
    return x[0];
}

INLINE float reduce_max(FloatVector x) {
    REDUCE_LANES(x, max_floats);
    return x[0];
}

/* Compute e^x to about 2 ULP. NaN propagates, and the result is 0 for x below about -87. */
INLINE FloatVector compute_exp(FloatVector x) {
    /* Adding this rounds to an integer and leaves the biased exponent in the low mantissa bits. */
    const FloatVector rounding_bias = broadcast_float(0x1.8p23f + 127);
    x = min_floats(broadcast_float(88), max_floats(broadcast_float(-88), x));
    FloatVector biased_exponent = multiply_add(x, broadcast_float(1.44269504f), rounding_bias);
    FloatVector exponent = biased_exponent - rounding_bias;
    FloatVector remainder = multiply_add(exponent, broadcast_float(-0.693359375f), x);
    remainder = multiply_add(exponent, broadcast_float(2.12194440e-4f), remainder);
    FloatVector series = broadcast_float(1.0f / 720);
    series = multiply_add(series, remainder, broadcast_float(1.0f / 120));
    series = multiply_add(series, remainder, broadcast_float(1.0f / 24));
    series = multiply_add(series, remainder, broadcast_float(1.0f / 6));
    series = multiply_add(series, remainder, broadcast_float(0.5f));
    series = multiply_add(series, remainder, broadcast_float(1));
    series = multiply_add(series, remainder, broadcast_float(1));
    return series * (FloatVector)((UintVector)biased_exponent << 23);
}

/* Compute softcap * tanh(x / softcap). Near 0, a Taylor series avoids catastrophic cancellation. */
INLINE FloatVector apply_softcap(FloatVector x, float softcap) {
    FloatVector scaled = x / softcap, square = scaled * scaled;
    FloatVector tanh_from_exp = 1 - 2 / (compute_exp(scaled + scaled) + 1);
    FloatVector series =
        multiply_add(square, broadcast_float(62.0f / 2835), broadcast_float(-17.0f / 315));
    series = multiply_add(series, square, broadcast_float(2.0f / 15));
    series = multiply_add(series, square, broadcast_float(-1.0f / 3));
    FloatVector tanh_from_series = multiply_add(series * square, scaled, scaled);
    return softcap * blend_floats(square < 0.09f, tanh_from_series, tanh_from_exp);
}
