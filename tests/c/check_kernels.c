/* Compares the kernels of each instruction set with scalar reference code. It needs neither Python
 * nor ONNX Runtime, so it also runs under an emulator. */
#include <string.h>

#include "check_attention.h"
#include "check_gemm.h"
#include "check_logits.h"
#include "check_recurrent.h"

#define ITERATION_COUNT 40

extern const KernelTable kernels_generic_gemm, kernels_emulated_avxvnni,
    kernels_emulated_avx512vnni;

static void check_kernels(const KernelTable *kernels) {
    for (size_t iteration = 0; iteration < ITERATION_COUNT; iteration++) {
        if (kernels->compute_gemm) check_gemm(kernels);
        check_attention(kernels);
        check_reduce_logits(kernels);
        check_causal_conv(kernels);
        check_delta_rule(kernels);
        free_allocations();
    }
    printf("checked %s\n", kernels->name);
}

int main(void) {
    const KernelTable *kernels;
    for (size_t index = 0; (kernels = get_supported_kernels(index)); index++) {
        check_kernels(kernels);
#ifdef HAS_EMULATED_VNNI
        if (strcmp(kernels->name, "avx2") == 0) { /* they are compiled for AVX2 */
            check_kernels(&kernels_emulated_avxvnni);
            check_kernels(&kernels_emulated_avx512vnni);
        }
#endif
    }
    for (size_t iteration = 0; iteration < ITERATION_COUNT; iteration++) {
        check_gemm(&kernels_generic_gemm);
        free_allocations();
    }
    printf("checked %s\n", kernels_generic_gemm.name);
    return failure_count != 0;
}
