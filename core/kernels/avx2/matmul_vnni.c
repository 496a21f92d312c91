/* The integer matrix products with AVX-VNNI. They use vpdpbusd, since the similar vpdpbusds saturates its sums. */
#include "core/kernels/avx2/ops.h"

enum { WEIGHT_OFFSET = 0, SUM_REGISTERS = 8 };
typedef ints sum_vector;

INLINE sum_vector dot(sum_vector sums, bytes unsigned_bytes, bytes signed_bytes)
{
    return (sum_vector)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)unsigned_bytes, (__m256i)signed_bytes);
}

#define MATMUL qd_matmul_avx2_vnni
#include "core/kernels/vector/matmul.h"

enum { BYTE_OFFSET = 0 };
#define dot_weights(bits, sums, weights, inputs) dot(sums, weights, inputs)
#define GROUPED_INTS qd_grouped_ints_avx2_vnni
#include "core/kernels/vector/grouped_ints.h"
