#include "core/kernels/avx512/ops.h"

#include "core/kernels/vector/table.h"

/* Without VNNI, wider vectors would give the integer product little: CPUs of that age have fewer ports for them. */
const qd_kernels qd_kernels_avx512 = {
    .name = "avx512",
    QD_VECTOR_KERNELS,
    .quantize = quantize,
    .matmul = qd_matmul_avx2,
};

const qd_kernels qd_kernels_avx512_vnni = {
    .name = "avx512-vnni",
    QD_VECTOR_KERNELS,
    .quantize = quantize,
    .matmul = qd_matmul_avx512_vnni,
};
