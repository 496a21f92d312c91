/* The two kernel tables for 64-bit Arm. They differ only in the integer matrix product. */
#include "core/kernels/neon/ops.h"

#include "core/kernels/vector/table.h"

const qd_kernels qd_kernels_neon = {
    .name = "neon",
    QD_VECTOR_KERNELS,
    .quantize = quantize,
    .matmul = qd_matmul_neon,
};

const qd_kernels qd_kernels_neon_dot = {
    .name = "neon-dot",
    QD_VECTOR_KERNELS,
    .quantize = quantize,
    .matmul = qd_matmul_neon_dot,
};
