/* The integer matrix product in plain NEON. 128 is added to each weight, so that both operands are unsigned bytes and
 * each product fits in 16 bits. */
#include "core/kernels/neon/ops.h"

enum { WEIGHT_OFFSET = 128, SUM_REGISTERS = 12 };
typedef uint32x4_t sum_vector;

INLINE sum_vector dot(sum_vector sums, bytes activations, bytes weights)
{
    const uint32x4_t a = (uint32x4_t)activations, w = (uint32x4_t)(weights ^ WEIGHT_OFFSET);
    /* Multiplies the first two bytes of each lane, and then the last two. */
    sums = vpadalq_u16(sums, vmull_u8((uint8x8_t)vmovn_u32(a), (uint8x8_t)vmovn_u32(w)));
    return vpadalq_u16(sums, vmull_u8((uint8x8_t)vshrn_n_u32(a, 16), (uint8x8_t)vshrn_n_u32(w, 16)));
}

#define MATMUL qd_matmul_neon
#include "core/kernels/vector/matmul.h"

/* The product with weights in groups has signed inputs, so there both operands are signed. */
enum { BYTE_OFFSET = 128 };

INLINE ints dot_weights(unsigned bits, ints sums, bytes weights, bytes inputs)
{
    if (bits == 8)
        weights ^= BYTE_OFFSET;
    const uint32x4_t a = (uint32x4_t)inputs, w = (uint32x4_t)weights;
    sums = vpadalq_s16(sums, vmull_s8((int8x8_t)vmovn_u32(a), (int8x8_t)vmovn_u32(w)));
    return vpadalq_s16(sums, vmull_s8((int8x8_t)vshrn_n_u32(a, 16), (int8x8_t)vshrn_n_u32(w, 16)));
}

#define GROUPED_INTS qd_grouped_ints_neon
#include "core/kernels/vector/grouped_ints.h"
