/* The integer matrix products with AVX-512 VNNI. They use vpdpbusd, since the similar vpdpbusds saturates its sums. */
#include "core/kernels/avx512/ops.h"

enum { WEIGHT_OFFSET = 0, SUM_REGISTERS = 24 };
typedef ints sum_vector;

INLINE sum_vector dot(sum_vector sums, bytes unsigned_bytes, bytes signed_bytes)
{
    return (sum_vector)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)unsigned_bytes, (__m512i)signed_bytes);
}

#define MATMUL qd_matmul_avx512_vnni
#include "core/kernels/vector/matmul.h"

enum { BYTE_OFFSET = 0 };
#define dot_weights(bits, sums, weights, inputs) dot(sums, weights, inputs)
#define GROUPED_INTS qd_grouped_ints_avx512_vnni
#include "core/kernels/vector/grouped_ints.h"
