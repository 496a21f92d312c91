/* The two kernel tables for AVX2. They differ only in the integer matrix product. */
#include "core/kernels/avx2/ops.h"

#include "core/kernels/avx2/symmetric.h"
#include "core/kernels/vector/table.h"

const qd_kernels qd_kernels_avx2 = {
    .name = "avx2",
    QD_VECTOR_KERNELS,
    .quantize = quantize_with_shortcut,
    .matmul = qd_matmul_avx2,
};

const qd_kernels qd_kernels_avx2_vnni = {
    .name = "avx2-vnni",
    QD_VECTOR_KERNELS,
    .quantize = quantize_with_shortcut,
    .matmul = qd_matmul_avx2_vnni,
};
