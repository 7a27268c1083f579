/* Instantiates the drivers. CMake compiles this file once per instruction set, and defines ISA_NAME
 * and ISA_HEADER. The check program also defines FORCE_GEMM, to run the plain-C microkernels. */
#include "attention.h"
#include "logits.h"
#include "recurrent.h"

#if HAS_TUNED_GEMM || defined(FORCE_GEMM)
#define ENABLE_GEMM
#include "gemm.h"
#endif

#define STRINGIFY_(token) #token
#define STRINGIFY(token) STRINGIFY_(token)
#define CONCAT_(a, b) a##b
#define CONCAT(a, b) CONCAT_(a, b)

const KernelTable CONCAT(kernels_, ISA_NAME) = {
    .name = STRINGIFY(ISA_NAME),
#ifdef ENABLE_GEMM
    .nr = NR,
    .get_gemm_workspace_size = get_gemm_workspace_size,
    .compute_gemm = compute_gemm,
#endif
    .compute_attention = compute_attention,
    .reduce_logits = reduce_logits,
    .compute_causal_conv = compute_causal_conv,
    .compute_delta_rule = compute_delta_rule,
};
