/* VNNI_HEADER with vpdpbusd in plain C, so that a CPU without VNNI executes the rest of it. */
#pragma once

#include <immintrin.h>
#include <math.h>
#include <string.h>

/* The header's only assembly statement is in accumulate_dot, whose parameters this names. */
#define __asm__(...)                                                                   \
    for (size_t byte = 0; byte < sizeof sum; byte++)                                   \
    sum[byte / 4] += ((uint8_t *)&weights)[byte] * ((int8_t *)&activations)[byte]
#include VNNI_HEADER
#undef __asm__
