/* Detects the instruction sets that both this CPU and the operating system support. */
#ifndef QD_CORE_KERNELS_CPU_H
#define QD_CORE_KERNELS_CPU_H

/* Each flag must cover every instruction set that core/kernels/sources.cmake enables for the files that need it. */
enum {
    QD_CPU_AVX2 = 1 << 0, /* With F16C, FMA and POPCNT. */
    QD_CPU_AVX_VNNI = 1 << 1,
    QD_CPU_AVX512 = 1 << 2, /* F, BW, DQ and VL. */
    QD_CPU_AVX512_VNNI = 1 << 3,
    QD_CPU_NEON = 1 << 4,
    QD_CPU_NEON_DOT = 1 << 5,
};

unsigned qd_cpu_features(void);

#endif
