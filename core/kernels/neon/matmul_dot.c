/* The integer matrix product with Arm's udot. Both of its operands are unsigned, so 128 is added to each weight. */
#include "core/kernels/neon/ops.h"

enum { WEIGHT_OFFSET = 128, SUM_REGISTERS = 24 };
typedef uint32x4_t sum_vector;

INLINE sum_vector dot(sum_vector sums, bytes activations, bytes weights)
{
    return vdotq_u32(sums, activations, weights ^ WEIGHT_OFFSET);
}

#define MATMUL qd_matmul_neon_dot
#include "core/kernels/vector/matmul.h"

/* The product with weights in groups has signed inputs, so there both operands are signed. */
enum { BYTE_OFFSET = 128 };

INLINE ints dot_weights(unsigned bits, ints sums, bytes weights, bytes inputs)
{
    if (bits == 8)
        weights ^= BYTE_OFFSET;
    return vdotq_s32(sums, (int8x16_t)weights, (int8x16_t)inputs);
}

#define GROUPED_INTS qd_grouped_ints_neon_dot
#include "core/kernels/vector/grouped_ints.h"
