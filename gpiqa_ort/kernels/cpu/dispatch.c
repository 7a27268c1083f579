/* Run-time CPU dispatch. CMake defines GPIQA_HAS_<NAME> for each instruction set that it built. */
#include <stdatomic.h>

#include "isa/cpu_features.h"
#include "kernels.h"

extern const KernelTable kernels_avx512vnni, kernels_avxvnni, kernels_avx2, kernels_neondot,
    kernels_neon, kernels_portable;

static const struct {
    const KernelTable *kernels;
    unsigned required_features;
} instruction_sets[] = {
#ifdef GPIQA_HAS_AVX512VNNI
    {&kernels_avx512vnni, CPU_AVX512VNNI},
#endif
#ifdef GPIQA_HAS_AVXVNNI
    {&kernels_avxvnni, CPU_AVXVNNI},
#endif
#ifdef GPIQA_HAS_AVX2
    {&kernels_avx2, CPU_AVX2},
#endif
#ifdef GPIQA_HAS_NEONDOT
    {&kernels_neondot, CPU_DOTPROD},
#endif
#ifdef GPIQA_HAS_NEON
    {&kernels_neon, 0},
#endif
    {&kernels_portable, 0},
};

/* Cached, because every graph node asks, and CPUID traps to the hypervisor in a virtual machine. */
static unsigned get_cpu_features(void) {
    static atomic_int cached_features = -1;
    if (cached_features < 0) cached_features = (int)detect_cpu_features();
    return (unsigned)cached_features;
}

const KernelTable *get_supported_kernels(size_t index) {
    for (size_t i = 0; i < sizeof instruction_sets / sizeof *instruction_sets; i++)
        if (!(instruction_sets[i].required_features & ~get_cpu_features()) && index-- == 0)
            return instruction_sets[i].kernels;
    return NULL;
}
