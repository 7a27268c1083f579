/* Run-time detection of the CPU features that the instruction sets require. It calls neither
 * __builtin_cpu_supports nor any other compiler run-time function: Clang on Windows has none. */
#pragma once

#include "../base.h"

enum {
    CPU_AVX2 = 1 << 0, /* with FMA and F16C */
    CPU_AVXVNNI = 1 << 1,
    CPU_AVX512VNNI = 1 << 2, /* with F, DQ, BW and VL */
    CPU_DOTPROD = 1 << 3,
};

#if defined(__x86_64__)
#include <cpuid.h>

typedef struct {
    unsigned eax, ebx, ecx, edx;
} CpuidResult;

/* Return zeros for a leaf that the CPU does not have. */
static CpuidResult read_cpuid(unsigned leaf, unsigned subleaf) {
    CpuidResult result = {0};
    __get_cpuid_count(leaf, subleaf, &result.eax, &result.ebx, &result.ecx, &result.edx);
    return result;
}

static bool has_bits(unsigned value, unsigned mask) { return (value & mask) == mask; }

static unsigned detect_cpu_features(void) {
    if (!has_bits(read_cpuid(1, 0).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return 0;
    /* XCR0 lists the registers that the operating system saves on a context switch. */
    enum { XCR0_YMM = 0x06, XCR0_ZMM = 0xe0, CPUID_AVXVNNI = 1 << 4 };
    unsigned xcr0, xcr0_high;
    __asm__("xgetbv" : "=a"(xcr0), "=d"(xcr0_high) : "c"(0));
    const CpuidResult extended = read_cpuid(7, 0);
    if (!has_bits(xcr0, XCR0_YMM) || !has_bits(extended.ebx, bit_AVX2)) return 0;
    unsigned features = CPU_AVX2;
    if (extended.eax >= 1 && has_bits(read_cpuid(7, 1).eax, CPUID_AVXVNNI)) features |= CPU_AVXVNNI;
    if (has_bits(xcr0, XCR0_ZMM) && has_bits(extended.ecx, bit_AVX512VNNI) &&
        has_bits(extended.ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL))
        features |= CPU_AVX512VNNI;
    return features;
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static unsigned detect_cpu_features(void) {
    enum { HWCAP_DOTPROD = 1 << 20 }; /* HWCAP_ASIMDDP, which old C libraries do not define */
    return getauxval(AT_HWCAP) & HWCAP_DOTPROD ? CPU_DOTPROD : 0;
}

#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static unsigned detect_cpu_features(void) {
    int has_dotprod = 0;
    size_t size = sizeof has_dotprod;
    /* macOS 11 does not have the key, and every CPU that runs it has dotprod. */
    if (sysctlbyname("hw.optional.arm.FEAT_DotProd", &has_dotprod, &size, NULL, 0))
        return CPU_DOTPROD;
    return has_dotprod ? CPU_DOTPROD : 0;
}

#elif defined(__aarch64__) && defined(_WIN32)
#include <windows.h>

static unsigned detect_cpu_features(void) {
    enum { PF_DOTPROD = 43 }; /* PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE, which old SDKs lack */
    return IsProcessorFeaturePresent(PF_DOTPROD) ? CPU_DOTPROD : 0;
}

#else
static unsigned detect_cpu_features(void) { return 0; }
#endif
