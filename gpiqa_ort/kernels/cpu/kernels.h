/* The CPU kernels behind the custom ops. They take pointers and sizes, keep no state, and do not
 * depend on ONNX Runtime.
 *
 * Work is split into tasks that may run on any thread in any order. The order of every sum depends
 * only on the model, so a row's result is independent of its batch and of the thread count. */
#pragma once

#include "attention_params.h"
#include "logits_params.h"
#include "recurrent_params.h"

#define MAX_BLOCK_SIZE 256
#define MAX_FP16_SCALE_BLOCKS 256 /* per column; a panel's fp16 scales are widened on the stack */

/* How a GEMM quantizes its activations. The values are those of the attribute int8_activations. */
typedef enum {
    ACTIVATIONS_FLOAT,
    ACTIVATIONS_PER_BLOCK, /* symmetric int8, with one scale per `block_size` values */
    /* Asymmetric int8 with one scale and zero point per row, and `scales` truncated to bfloat16, as
     * in KleidiAI. It requires 4 bits, no `zero_points`, and whole blocks of at least 32. */
    ACTIVATIONS_PER_ROW,
} ActivationFormat;

/* output = [silu(gate) *] (rms_norm(input) x weights + bias) + residual
 *
 * The weights are packed in panels of nr columns. Each 32-bit word holds 32 / bits consecutive k of
 * one column, least significant first, as in MatMulNBits. If `gated`, the first nr / 2 columns of
 * each panel are the gate projection and the others are the up projection. */
typedef struct {
    size_t m, k, n;
    size_t bits;       /* 4, 8, or 32 for float weights */
    size_t block_size; /* weights per scale; the packed weights pad k to a multiple of it */
    ActivationFormat int8_activations;
    bool gated;
    bool rounds_input;   /* to fp16, after the norm */
    bool rounds_product; /* to fp16, after the bias and before the gate and the residual */
    bool rounds_residual;
    bool fp16_scales; /* each float of `scales` stores two halves */
    float epsilon;
    const float *input;         /* [m][k] */
    const uint32_t *weights;    /* [panels][words][nr] */
    const float *scales;        /* [panels][blocks][nr], or NULL if bits is 32 */
    const uint8_t *zero_points; /* [panels][blocks][nr], or NULL for 2^(bits-1) */
    const float *bias;          /* [panels][nr], or NULL */
    const float *column_sums;   /* [panels][nr] of the dequantized weights; ACTIVATIONS_PER_ROW */
    const float *norm_weight;   /* [k], or NULL for no RMS norm */
    const float *residual;      /* [m][n], or NULL */
    float *output;              /* [m][n] */
    void *workspace;            /* get_gemm_workspace_size bytes, aligned to CACHE_LINE_BYTES */
} GemmParams;

/* The kernels of one instruction set. Those that return bool return false if malloc fails. */
typedef struct {
    const char *name;
    size_t nr; /* 0 if there is no tuned GEMM; the two GEMM functions are then NULL */
    size_t (*get_gemm_workspace_size)(const GemmParams *);
    void (*compute_gemm)(const GemmParams *, ThreadPool *);
    bool (*compute_attention)(const AttentionParams *, ThreadPool *);
    bool (*reduce_logits)(const LogitsParams *, ThreadPool *);
    void (*compute_causal_conv)(const CausalConvParams *, ThreadPool *);
    void (*compute_delta_rule)(const DeltaRuleParams *, ThreadPool *);
} KernelTable;

/* Index the instruction sets that this CPU supports, fastest first. Return NULL past the last. */
const KernelTable *get_supported_kernels(size_t index);
