/* The integer matrix product with AVX-512 VNNI. It uses vpdpbusd, since the similar vpdpbusds saturates its sums. */
#include <immintrin.h>

#define LANES 16
#include "core/kernels/vector/types.h"

enum { WEIGHT_OFFSET = 0, SUM_REGISTERS = 24 };
typedef ints totals;

INLINE totals dot(totals sums, bytes activations, bytes weights)
{
    return (totals)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)activations, (__m512i)weights);
}

#define MATMUL qd_matmul_avx512_vnni
#include "core/kernels/vector/matmul.h"
