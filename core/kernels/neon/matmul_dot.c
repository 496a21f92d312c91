/* The integer matrix product with Arm's udot. Both of its operands are unsigned, so 128 is added to each weight. */
#include <arm_neon.h>

#define LANES 4
#include "core/kernels/vector/types.h"

enum { WEIGHT_OFFSET = 128, SUM_REGISTERS = 24 };
typedef uint32x4_t totals;

INLINE totals dot(totals sums, bytes activations, bytes weights)
{
    return vdotq_u32(sums, activations, weights ^ WEIGHT_OFFSET);
}

#define MATMUL qd_matmul_neon_dot
#include "core/kernels/vector/matmul.h"
