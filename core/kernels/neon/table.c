/* The two kernel tables for 64-bit Arm. They differ only in the integer matrix products. */
#include "core/kernels/neon/ops.h"

#include "core/kernels/vector/table.h"

const qd_kernels qd_kernels_neon = QD_VECTOR_TABLE("neon", quantize, neon);
const qd_kernels qd_kernels_neon_dot = QD_VECTOR_TABLE("neon-dot", quantize, neon_dot);
