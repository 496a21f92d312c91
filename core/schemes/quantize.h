/* The functions of quantd/quantize.h that quantd/blocks.h lacks, for a whole format. The public ones call these. */
#ifndef QD_CORE_SCHEMES_QUANTIZE_H
#define QD_CORE_SCHEMES_QUANTIZE_H

#include "core/schemes/quant_format.h"

qd_status qd_format_gradient(const qd_context *context, const qd_tensor *input, const qd_tensor *output_gradient,
                             const qd_quant_format *format, const qd_range *range, bool learnable, qd_gradients *out,
                             qd_error *err);

qd_status qd_format_derive_scale(const qd_context *context, const qd_quant_format *format, const qd_range *range,
                                 qd_tensor *scale, qd_tensor *zero_point, qd_error *err);

/* `blocks` may be NULL. */
qd_status qd_format_dequantize(const qd_context *context, const qd_quantized *quantized, const qd_blocks *blocks,
                               bool signed_scales, qd_tensor *output, qd_error *err);

#endif
