/* The interface between the drivers and an instruction set. ISA_HEADER names the header in isa/
 * that implements it; isa/common/generic.h has a plain-C version of the vector operations.
 *
 * Constants
 *   LANES                 floats per vector; defined before simd.h is included
 *   HAS_TUNED_GEMM        0 leaves matrix multiplications to ONNX Runtime
 *   MR_F32, MR_INT8       rows of a GEMM tile, with float and with int8 activations
 *   NR                    columns of a GEMM tile and of a packed weight panel
 *   KR                    consecutive k that one lane of the int8 dot product sums
 *   ATTENTION_MR, ATTENTION_NR   rows and columns of an attention tile
 *   INT8_WEIGHT_OFFSET    what the int8 microkernel subtracts from each 8-bit weight
 *   UNPACK_INT8           1 if the driver subtracts that offset, once for all row tiles
 *   SUM_BY_PARTS          1 if the PER_ROW microkernel keeps running int32 sums; see gemm.h
 *   CENTER_INT4           1 if unpacking subtracts the zero points of 4-bit weights; see LhsFormat
 *   WIDEN_INT8            1 if 8-bit weights are unpacked to int16; see isa/avx2_winograd.h
 *
 * Vector operations
 *   multiply_add, max_floats, min_floats, sqrt_floats, load_tail, REDUCE_LANES
 *   load_halves, store_halves
 *   max_ints, min_ints, round_to_ints, load_uint8s, narrow_to_int8s, shuffle_bytes (GEMM only)
 *
 * Microkernels
 *   gemm_f32_microkernel                   see isa/common/microkernel_f32.h
 *   pack_lhs_int8, gemm_int8_microkernel   see isa/common/microkernel_int8.h */
#pragma once

#include ISA_HEADER

_Static_assert(KV_CACHE_ALIGNMENT % LANES == 0, "LANES must divide KV_CACHE_ALIGNMENT");
_Static_assert(NR % (2 * LANES) == 0, "each half of a gated panel must be whole vectors");
_Static_assert(ATTENTION_NR % LANES == 0, "ATTENTION_NR must be a multiple of LANES");
_Static_assert(MR_F32 <= MAX_SPECIALIZED_COUNT && MR_INT8 <= MAX_SPECIALIZED_COUNT &&
                   ATTENTION_MR <= MAX_SPECIALIZED_COUNT,
               "SPECIALIZE needs a case for each row count");
