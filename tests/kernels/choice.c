/* Which table each kind of CPU gets. This program stands in for core/kernels/cpu.c, and runs no kernel. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/kernels/cpu.h"
#include "core/kernels/kernels.h"

static const struct {
    unsigned features;
    const char *best;
    const char *refused;
} cpus[] = {
    {0, "scalar", "avx2"},
#if defined(__x86_64__)
    {QD_CPU_AVX2, "avx2", "avx2-vnni"},
    {QD_CPU_AVX2 | QD_CPU_AVX_VNNI, "avx2-vnni", "avx512"},
    {QD_CPU_AVX2 | QD_CPU_AVX512, "avx512", "avx512-vnni"},
    {QD_CPU_AVX2 | QD_CPU_AVX512 | QD_CPU_AVX512_VNNI, "avx512-vnni", "avx2-vnni"},
    {QD_CPU_AVX2 | QD_CPU_AVX_VNNI | QD_CPU_AVX512 | QD_CPU_AVX512_VNNI, "avx512-vnni", "neon"},
    /* A hypervisor may hide any feature. */
    {QD_CPU_AVX2 | QD_CPU_AVX512_VNNI, "avx2", "avx512-vnni"},
    {QD_CPU_AVX_VNNI | QD_CPU_AVX512 | QD_CPU_AVX512_VNNI, "scalar", "avx512"},
#elif defined(__aarch64__)
    {QD_CPU_NEON, "neon", "neon-dot"},
    {QD_CPU_NEON | QD_CPU_NEON_DOT, "neon-dot", "avx2"},
#endif
};

static unsigned features;

unsigned qd_cpu_features(void)
{
    return features;
}

int main(void)
{
    for (size_t i = 0; i < QD_COUNT(cpus); i++) {
        features = cpus[i].features;
        const qd_kernels *best = qd_kernels_best(), *found = NULL;
        qd_error err;
        if (strcmp(best->name, cpus[i].best) != 0 || qd_kernels_find(best->name, &found, &err) != QD_OK ||
            found != best || qd_kernels_find(cpus[i].refused, &found, &err) != QD_INVALID ||
            !strstr(err.detail, "this CPU cannot run")) {
            printf("features %#x should give %s and refuse %s; the choice was %s\n", features, cpus[i].best,
                   cpus[i].refused, best->name);
            return EXIT_FAILURE;
        }
    }
    return EXIT_SUCCESS;
}
