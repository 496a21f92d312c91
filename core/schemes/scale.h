/* Derives scales, zero points and a plan, as the `onnx`, `pytorch` and `pytorch_quantization` conventions each do. */
#ifndef QD_CORE_SCHEMES_SCALE_H
#define QD_CORE_SCHEMES_SCALE_H

#include "core/schemes/quant_format.h"

/* The arrays have one value for each group, and are in the arena or borrowed from the arguments. */
typedef struct qd_scaling {
    qd_plan plan;
    const float *scale;      /* The scales as the caller sees them. The plan may use their reciprocals. */
    const float *zero_point; /* NULL if all are 0. */
} qd_scaling;

/* Derives the scaling from each group's `min` and `max`, which are finite. The scales are rounded to the format's type
 * first, so that zero points and codes are chosen for the very scales that are stored. QD_NOT_FINITE if one overflows.
 */
qd_status qd_scaling_for_format(qd_arena *arena, const qd_quant_format *format, size_t groups, const float *min,
                                const float *max, qd_scaling *out, qd_error *err);

static inline qd_status qd_scaling_from_extremes(qd_arena *arena, const qd_scheme *scheme, size_t groups,
                                                 const float *min, const float *max, qd_scaling *out, qd_error *err)
{
    const qd_quant_format format = qd_format_of(scheme);
    return qd_scaling_for_format(arena, &format, groups, min, max, out, err);
}

/* Makes the scaling for given scales, which are above 0. The zero points are valid codes, or NULL if all are 0. */
qd_status qd_scaling_from_scale(qd_arena *arena, const qd_scheme *scheme, size_t groups, const float *scale,
                                const float *zero_point, qd_scaling *out, qd_error *err);

/* Copies the scales and zero points into tensors of `shape`, as qd_quantize returns them. */
qd_status qd_scaling_tensors(qd_arena *arena, const qd_scheme *scheme, const qd_scaling *scaling, const qd_shape *shape,
                             qd_tensor *scale, qd_tensor *zero_point, qd_error *err);

#endif
