/* Derives scales and a plan as the `compressed_tensors`, `modelopt` and `torchao` conventions each do, for NVFP4,
 * MXFP4, MXFP8 and float8_e4m3fn. core/kernels/block_rules.h has the loops. */
#ifndef QD_CORE_SCHEMES_BLOCK_SCALES_H
#define QD_CORE_SCHEMES_BLOCK_SCALES_H

#include "core/kernels/kernels.h"
#include "core/schemes/quant_format.h"

/* NVFP4's global scale for a tensor whose largest magnitude is `amax`. It is always positive and finite. */
float qd_global_scale_for(const qd_quant_format *format, float amax);

/* Every function below needs the global scale in the format, if the dtype has one. */

qd_block_rule qd_block_rule_of(const qd_quant_format *format);

/* The part of the plan that does not depend on the data. */
qd_plan qd_block_codes(const qd_quant_format *format);

/* Turns each group's largest magnitude into its scale, in place. QD_NOT_FINITE if a scale overflows. */
qd_status qd_block_scales_from_amax(const qd_quant_format *format, size_t groups, float *values, qd_error *err);

/* Makes the plan that quantizes with these scales, and borrows them. */
qd_status qd_block_plan(qd_arena *arena, const qd_quant_format *format, size_t groups, const float *scale, qd_plan *out,
                        qd_error *err);

/* A group's step is what its codes are multiplied by. It is the scale itself, unless there is a global scale. `steps`
 * may be `scale`. */
void qd_block_steps(const qd_quant_format *format, size_t groups, const float *scale, float *steps);

/* The scale of a block-scaled dtype whose step is nearest to `step`, a positive number. */
float qd_block_scale_near(const qd_quant_format *format, float step);

/* A block-scaled dtype keeps each scale in a byte: an E4M3 number for NVFP4, and the exponent plus 127 for MX. The
 * first function says whether a positive number is such a scale, and the second takes only those that are. */
bool qd_is_block_scale(qd_dtype dtype, float scale);
void qd_encode_block_scales(const qd_kernels *kernels, qd_dtype dtype, size_t n, const float *scale, uint8_t *bytes);
void qd_decode_block_scales(const qd_kernels *kernels, qd_dtype dtype, size_t n, const uint8_t *bytes, float *scale);

#endif
