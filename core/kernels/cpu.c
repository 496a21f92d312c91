#include "core/kernels/cpu.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <stdbool.h>

/* F16C and AVX-VNNI are read from CPUID, because clang's __builtin_cpu_supports knows neither. */
static bool has_f16c(void)
{
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

static bool has_avx_vnni(void)
{
    /* Subleaf 0 of leaf 7 gives the highest valid subleaf in eax, so it is checked before subleaf 1 is read. */
    enum { AVX_VNNI_BIT = 1 << 4 };
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && eax >= 1 &&
           __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & AVX_VNNI_BIT);
}

/* __builtin_cpu_supports also checks that the operating system saves the wide registers on a context switch. */
unsigned qd_cpu_features(void)
{
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("popcnt") ||
        !has_f16c())
        return 0;
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return QD_CPU_AVX2 | (has_avx_vnni() ? QD_CPU_AVX_VNNI : 0U) | (avx512 ? QD_CPU_AVX512 : 0U) |
           (__builtin_cpu_supports("avx512vnni") ? QD_CPU_AVX512_VNNI : 0U);
}

#elif defined(__aarch64__)
#include <sys/auxv.h>

unsigned qd_cpu_features(void)
{
    return QD_CPU_NEON | (getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? QD_CPU_NEON_DOT : 0U);
}

#else
unsigned qd_cpu_features(void)
{
    return 0;
}
#endif
