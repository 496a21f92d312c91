/* The functions of quantd/quantize.h for formats that a scheme alone cannot describe: NVFP4 with its global scale,
 * torchao's two ways to scale MXFP4 and MXFP8, and tiles. docs/block-formats.md has their arithmetic. */
#ifndef QUANTD_BLOCKS_H
#define QUANTD_BLOCKS_H

#include "quantd/quantize.h"

/* The daemon saves these numbers in its store, so new values are added at the end. */
typedef enum qd_scaling_mode { QD_SCALING_FLOOR, QD_SCALING_RCEIL } qd_scaling_mode;

/* What is added to a scheme. All zeros add nothing, and a NULL pointer to it means the same. */
typedef struct qd_blocks {
    /* If not 0, each tile of this shape over the last dimensions has one scale. The scheme then has no axes and no
     * `block_size`. */
    qd_shape tile;
    qd_scaling_mode scaling_mode; /* For `mxfp4` and `mxfp8` under QD_TORCHAO. */
    /* For `nvfp4`, in the convention's own direction. If it is 0, it is derived from the range's `amax`, or `min` and
     * `max`, which are single numbers for this dtype, or else from the tensor. */
    float global_scale;
} qd_blocks;

/* `*global_scale` gets the one that was used, or 0 if the dtype has none. Only `nvfp4` needs that pointer. */
QD_API qd_status qd_quantize_blocks(const qd_context *context, const qd_tensor *input, const qd_scheme *scheme,
                                    const qd_blocks *blocks, const qd_range *range, const qd_quantize_options *options,
                                    qd_quantized *out, float *global_scale, qd_error *err);

/* For `nvfp4`, `blocks` must have the global scale that the codes were made with. */
QD_API qd_status qd_dequantize_blocks(const qd_context *context, const qd_quantized *quantized, const qd_blocks *blocks,
                                      qd_tensor *output, qd_error *err);

QD_API qd_status qd_fake_quantize_blocks(const qd_context *context, const qd_tensor *input, const qd_scheme *scheme,
                                         const qd_blocks *blocks, const qd_range *range, qd_report *report,
                                         qd_tensor *output, qd_error *err);

#endif
