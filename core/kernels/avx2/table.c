/* The two kernel tables for AVX2. They differ only in the integer matrix products. */
#include "core/kernels/avx2/ops.h"

#include "core/kernels/avx2/symmetric.h"
#include "core/kernels/vector/table.h"

const qd_kernels qd_kernels_avx2 = QD_VECTOR_TABLE("avx2", quantize_with_shortcut, avx2);
const qd_kernels qd_kernels_avx2_vnni = QD_VECTOR_TABLE("avx2-vnni", quantize_with_shortcut, avx2_vnni);
