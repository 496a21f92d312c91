/* The integer matrix product in plain NEON. 128 is added to each weight, so that both operands are unsigned bytes and
 * each product fits in 16 bits. */
#include <arm_neon.h>

#define LANES 4
#include "core/kernels/vector/types.h"

enum { WEIGHT_OFFSET = 128, SUM_REGISTERS = 12 };
typedef uint32x4_t totals;

INLINE totals dot(totals sums, bytes activations, bytes weights)
{
    const uint32x4_t a = (uint32x4_t)activations, w = (uint32x4_t)(weights ^ WEIGHT_OFFSET);
    /* Multiplies the first two bytes of each lane, and then the last two. */
    sums = vpadalq_u16(sums, vmull_u8((uint8x8_t)vmovn_u32(a), (uint8x8_t)vmovn_u32(w)));
    return vpadalq_u16(sums, vmull_u8((uint8x8_t)vshrn_n_u32(a, 16), (uint8x8_t)vshrn_n_u32(w, 16)));
}

#define MATMUL qd_matmul_neon
#include "core/kernels/vector/matmul.h"
