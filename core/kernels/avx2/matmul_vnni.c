/* The integer matrix product with AVX-VNNI. It uses vpdpbusd, since the similar vpdpbusds saturates its sums. */
#include <immintrin.h>

#define LANES 8
#include "core/kernels/vector/types.h"

enum { WEIGHT_OFFSET = 0, SUM_REGISTERS = 8 };
typedef ints totals;

INLINE totals dot(totals sums, bytes activations, bytes weights)
{
    return (totals)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)activations, (__m256i)weights);
}

#define MATMUL qd_matmul_avx2_vnni
#include "core/kernels/vector/matmul.h"
