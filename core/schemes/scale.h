/* Derives scales, zero points and a plan, as the `onnx`, `pytorch` and `pytorch_quantization` conventions each do.
 * For the other conventions, these functions call those of block_scales.h. */
#ifndef QD_CORE_SCHEMES_SCALE_H
#define QD_CORE_SCHEMES_SCALE_H

#include <float.h>
#include <math.h>

#include "core/schemes/quant_format.h"

/* Unlike fminf, fmaxf and rintf, these three are vectorized without instructions that some x86-64 CPU lacks. */
static inline float qd_lesser(float a, float b)
{
    return a < b ? a : b;
}

static inline float qd_greater(float a, float b)
{
    return a > b ? a : b;
}

/* Rounds a value whose magnitude is below 2^22 to an integer, with ties to even. It never gives -0. */
static inline float qd_round_small(float value)
{
    return (value + 0x1.8p23F) - 0x1.8p23F;
}

/* The code of an integer dtype that is nearest to `value`. */
static inline float qd_nearest_code(const qd_plan *codes, float value)
{
    return qd_round_small(qd_greater(qd_lesser(value, codes->high), codes->low));
}

/* Rounds a positive scale to a value of `element`, or to infinity if it is too large. It rounds to nearest, but upwards
 * among that type's subnormal numbers. Those are so far apart that rounding down could clip half of a group's range, or
 * give a scale of 0. */
static inline float qd_round_scale(qd_element element, float scale)
{
    const uint32_t bits = qd_float_bits(scale);
    if (element == QD_F32)
        return scale;
    if (element == QD_BF16)
        return qd_float_from_bits((scale < FLT_MIN ? (bits + 0xffff) >> 16 : qd_bfloat16_bits(scale)) << 16);
    if (scale < 0x1p-14F)
        return ceilf(scale * 0x1p24F) * 0x1p-24F;
    return scale < 65520 ? qd_float_from_bits(qd_round_off(bits, 13) << 13) : INFINITY;
}

/* The zero point of a symmetric scheme. It is the middle of the codes for a `uint` dtype without `is_unsigned`, and
 * otherwise 0. */
float qd_symmetric_zero_point(const qd_scheme *scheme);

/* QD_INVALID for an asymmetric float dtype, which works with a given scale but with no range. */
qd_status qd_check_derivable(const qd_scheme *scheme, qd_error *err);

/* The arrays have one value for each group, and are in the arena or borrowed from the arguments. */
typedef struct qd_scaling {
    qd_plan plan;
    const float *scale;      /* The scales as the caller sees them. The plan may use their reciprocals. */
    const float *zero_point; /* NULL stands for all zeros. */
    float global_scale;      /* 0 if the dtype has none. */
    bool borrows_scale;      /* `scale` may point into a tensor of the caller's, so a result must have a copy. */
} qd_scaling;

/* Derives the scaling from each group's `min` and `max`, which are finite. The scales are rounded to the format's
 * `scale_element` first, so that zero points and codes are chosen for the very scales that are stored. QD_NOT_FINITE if
 * a scale overflows. */
qd_status qd_scaling_for_format(qd_arena *arena, const qd_quant_format *format, size_t groups, const float *min,
                                const float *max, qd_scaling *out, qd_error *err);

static inline qd_status qd_scaling_from_extremes(qd_arena *arena, const qd_scheme *scheme, size_t groups,
                                                 const float *min, const float *max, qd_scaling *out, qd_error *err)
{
    const qd_quant_format format = qd_format_of(scheme);
    return qd_scaling_for_format(arena, &format, groups, min, max, out, err);
}

/* qd_scaling_for_format under the conventions of block_scales.h. It turns `amax` into the scales, in place. */
qd_status qd_scaling_from_magnitudes(qd_arena *arena, const qd_quant_format *format, size_t groups, float *amax,
                                     qd_scaling *out, qd_error *err);

/* Makes the scaling for given scales, which are above 0. The zero points are valid codes, or NULL if all are 0. */
qd_status qd_scaling_from_scale(qd_arena *arena, const qd_quant_format *format, size_t groups, const float *scale,
                                const float *zero_point, qd_scaling *out, qd_error *err);

/* Gives the scales and zero points as tensors of `shape`, as qd_quantize returns them. */
qd_status qd_scaling_tensors(qd_arena *arena, const qd_scheme *scheme, const qd_scaling *scaling, const qd_shape *shape,
                             qd_tensor *scale, qd_tensor *zero_point, qd_error *err);

#endif
