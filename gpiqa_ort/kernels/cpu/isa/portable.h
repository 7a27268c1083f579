/* Any CPU, in plain C. Only the check program runs its GEMM microkernels, which are not tuned. */
#pragma once

#include "common/generic.h"
#include "common/generic_dot.h"

#define HAS_TUNED_GEMM 0
#define MR_F32 4
#define MR_INT8 4
#ifndef NR /* the check program overrides it */
#define NR 8
#endif
#define KR 4
#define ATTENTION_MR 6
#define ATTENTION_NR 8

/* a * b + c. The build disables contraction, so only this function may fuse the two roundings. */
INLINE FloatVector multiply_add(FloatVector a, FloatVector b, FloatVector c) { return a * b + c; }

#include "common/microkernel_f32.h"
#include "common/microkernel_int8.h"
