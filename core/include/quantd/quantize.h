/* Quantization under any convention. Tiles, and the global scale of `nvfp4`, need the functions of quantd/blocks.h.
 *
 * Inputs are borrowed, and may have any element type; the arithmetic is float32. Results live in the context's arena.
 * An argument may point into the result's own struct, as when a call reuses the scale that the last one left there. A
 * NaN or an infinity, given or arising, is QD_NOT_FINITE. After a failure the result is unspecified.
 *
 * The bits are exact in C's default floating-point environment: rounding to nearest, with subnormals kept. A program
 * that is linked with -ffast-math flushes subnormals to zero, and so may get other bits. */
#ifndef QUANTD_QUANTIZE_H
#define QUANTD_QUANTIZE_H

#include <stdint.h>

#include "quantd/scheme.h"

/* Where the scale comes from: `scale` and perhaps `zero_point`; or `amax`; or `min` and `max`; or, if all are NULL,
 * the tensor itself. Each has the shape that qd_scheme_scale_shape gives, except that with a single group any tensor
 * of one element is accepted. A NULL range is the same as one whose members are all NULL. */
typedef struct qd_range {
    const qd_tensor *scale;
    const qd_tensor *zero_point;
    const qd_tensor *amax;
    const qd_tensor *min;
    const qd_tensor *max;
} qd_range;

/* How much quantizing has changed the values. The sums are made in double. */
typedef struct qd_report {
    uint64_t count;
    uint64_t clipped; /* Elements whose code had to be clamped to the lowest or highest one. */
    double signal;    /* The sum of x^2. */
    double noise;     /* The sum of (x - y)^2, where y is the dequantized code. */
    double max_abs;   /* The largest |x - y|. */
} qd_report;

typedef struct qd_quantized {
    qd_scheme scheme;
    qd_shape shape;       /* The shape of the tensor that the codes stand for. */
    bool packed;          /* `values` is a flat uint8 vector of 2- or 4-bit codes, the first in a byte's lowest bits. */
    qd_tensor values;     /* The codes, in the narrowest element that holds them. */
    qd_tensor scale;      /* float32. */
    qd_tensor zero_point; /* In the element type of unpacked codes. For a float dtype it is int8 zeros. */
} qd_quantized;

typedef struct qd_quantize_options {
    bool packed;
    qd_report *report; /* Filled if not NULL. */
} qd_quantize_options;

/* `options` may be NULL. With the `binary` dtype, `scale` and `zero_point` are left with NULL data. */
QD_API qd_status qd_quantize(const qd_context *context, const qd_tensor *input, const qd_scheme *scheme,
                             const qd_range *range, const qd_quantize_options *options, qd_quantized *out,
                             qd_error *err);

/* The `binary` dtype with a threshold: `bits` gets the uint8 bytes of numpy.packbits(input > threshold, axis=-1).
 * `threshold` is one number, a vector as long as the input's last axis, or NULL for 0. */
QD_API qd_status qd_binarize(const qd_context *context, const qd_tensor *input, const qd_tensor *threshold,
                             qd_tensor *bits, qd_error *err);

/* Takes what qd_quantize gave, or the same fields from elsewhere: `values`, `scale` and `zero_point` may have any
 * element type, `zero_point.data` may be NULL, and `shape` is read only if `packed`. For a float dtype, uint8 `values`
 * are bit patterns and wider ones are the numbers themselves. QD_UNUSABLE for a value that is no code of the dtype.
 * `output` is float32, here and in qd_dequantize_signed and qd_fake_quantize. */
QD_API qd_status qd_dequantize(const qd_context *context, const qd_quantized *quantized, qd_tensor *output,
                               qd_error *err);

/* qd_dequantize for codes whose scales may be negative, as those of quantd/solver.h are under `signed_scales`. */
QD_API qd_status qd_dequantize_signed(const qd_context *context, const qd_quantized *quantized, qd_tensor *output,
                                      qd_error *err);

/* Quantizes and dequantizes in one pass. `report` may be NULL. */
QD_API qd_status qd_fake_quantize(const qd_context *context, const qd_tensor *input, const qd_scheme *scheme,
                                  const qd_range *range, qd_report *report, qd_tensor *output, qd_error *err);

typedef struct qd_gradients {
    qd_tensor input;
    qd_tensor scale; /* `scale` and `zero_point` are filled only if `learnable`. */
    qd_tensor zero_point;
} qd_gradients;

/* The straight-through gradient of qd_fake_quantize, given the gradient of its output. */
QD_API qd_status qd_fake_quantize_gradient(const qd_context *context, const qd_tensor *input,
                                           const qd_tensor *output_gradient, const qd_scheme *scheme,
                                           const qd_range *range, bool learnable, qd_gradients *out, qd_error *err);

/* Gives the scale and zero point that qd_quantize would derive from `range`, without a tensor to quantize. `range` must
 * give `scale`, `amax`, or `min` and `max`, and the results have the shape of those tensors. */
QD_API qd_status qd_derive_scale(const qd_context *context, const qd_scheme *scheme, const qd_range *range,
                                 qd_tensor *scale, qd_tensor *zero_point, qd_error *err);

#endif
