/* The two kernel tables for AVX-512. They differ only in the integer matrix products. */
#include "core/kernels/avx512/ops.h"

#include "core/kernels/avx2/symmetric.h"
#include "core/kernels/vector/table.h"

/* The table without VNNI borrows the AVX2 matrix products. CPUs without VNNI have fewer execution ports for 512-bit
 * vectors than for 256-bit ones, so a wider version would gain little. */
const qd_kernels qd_kernels_avx512 = QD_VECTOR_TABLE("avx512", quantize_with_shortcut, avx2);

const qd_kernels qd_kernels_avx512_vnni = QD_VECTOR_TABLE("avx512-vnni", quantize_with_shortcut, avx512_vnni);
