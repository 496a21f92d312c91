/* Stands in for core/kernels/cpu.c where intrinsics.h stands in for the instructions. It builds them from AVX2. */
#include "core/kernels/cpu.h"

unsigned qd_cpu_features(void)
{
    return __builtin_cpu_supports("avx2") ? QD_CPU_AVX2 | QD_CPU_AVX_VNNI | QD_CPU_AVX512 | QD_CPU_AVX512_VNNI : 0;
}
