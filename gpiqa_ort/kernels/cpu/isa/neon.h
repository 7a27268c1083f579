/* Every AArch64 CPU. Without dotprod, ONNX Runtime keeps activations in float, so the int8 dot
 * product here runs only for the arithmetic of another CPU. */
#pragma once

#include "common/aarch64.h"

#define MR_INT8 2
#define UNPACK_INT8 0
#define SUM_BY_PARTS 0

/* The sum of two products fits in int16, because 8-bit weights never meet the activation -128. */
INLINE IntVector accumulate_dot(IntVector sum, UintVector weights, IntVector activations,
                                bool is_int4) {
    IntVector low, high;
    __asm__("smull %1.8h, %3.8b, %4.8b\n"
            "smull2 %2.8h, %3.16b, %4.16b\n"
            "addp %1.8h, %1.8h, %2.8h\n"
            "sadalp %0.4s, %1.8h"
            : "+w"(sum), "=&w"(low), "=&w"(high)
            : "w"(is_int4 ? weights : weights ^ 0x80808080u), "w"(activations));
    return sum;
}

#define begin_dot(correction, is_int4) (correction)
#define finish_dot(sum, correction, is_int4) (sum)

#include "common/microkernel_f32_aarch64.h"
#include "common/microkernel_int8.h"
