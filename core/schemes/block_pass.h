/* A faster way to quantize to a block-scaled dtype. It finds the scales and makes the codes of one tile after another,
 * while that tile is in the nearest cache, with the same kernels as the general way. */
#ifndef QD_CORE_SCHEMES_BLOCK_PASS_H
#define QD_CORE_SCHEMES_BLOCK_PASS_H

#include "core/schemes/quant_format.h"

/* Whether the pass can quantize a tensor of this layout: the dtype is block-scaled, and the blocks are whole rows. */
bool qd_block_pass_suits(const qd_quant_format *format, const qd_layout *layout);

/* Fills `scale`, `codes` and any global scale that the format lacks. Returns false if it meets a NaN, an infinity or an
 * overflow, which the general way will then explain. */
bool qd_block_pass(const qd_context *context, const qd_tensor *input, qd_quant_format *format, bool packed,
                   float *scale, void *codes);

#endif
