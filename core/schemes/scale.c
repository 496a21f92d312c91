#include "core/schemes/scale.h"

#include <float.h>
#include <math.h>

#include "core/schemes/block_scales.h"

/* If a group's amax is at most this, pytorch_quantization treats the group as all zeros, and gives every element the
 * code 0. Such a group is called dead. */
#define DEAD_AMAX 0x1p-24F

static qd_status check_overflow(size_t groups, const float *values, const char *remedy, qd_error *err)
{
    /* A loop with no early exit can be vectorized. */
    int has_overflowed = 0;
    for (size_t group = 0; group < groups; group++)
        has_overflowed |= !isfinite(values[group]);
    if (!has_overflowed)
        return QD_OK;
    if (groups == 1)
        return qd_fail(err, QD_NOT_FINITE, "scale", "%s", remedy);
    size_t first = 0;
    while (isfinite(values[first]))
        first++;
    return qd_fail(err, QD_NOT_FINITE, "scale", "in group %zu, %s", first, remedy);
}

/* pytorch_quantization works from amax: it multiplies by highest code / amax, and divides by the same on the way
 * back. */
static qd_status scaling_from_amax(qd_arena *arena, const qd_scheme *scheme, size_t groups, const float *amax,
                                   qd_scaling *out, qd_error *err)
{
    float *factor = QD_TRY_NEW(qd_arena_alloc(arena, groups, 4 * sizeof(float), err));
    float *step = factor + groups, *scale = step + groups, *negated = scale + groups;
    qd_plan plan = qd_scheme_codes(scheme);
    for (size_t group = 0; group < groups; group++) {
        const bool dead = amax[group] <= DEAD_AMAX;
        factor[group] = dead ? 0 : plan.high / amax[group];
        step[group] = dead ? 1 : factor[group];
        scale[group] = dead ? 1 : amax[group] / plan.high;
        negated[group] = -amax[group];
    }
    plan.factor = factor;
    plan.step = step;
    plan.divide_by_step = true;
    plan.pass_low = negated;
    plan.pass_high = amax;
    *out = (qd_scaling){.plan = plan, .scale = scale};
    return QD_OK;
}

qd_status qd_scaling_from_scale(qd_arena *arena, const qd_quant_format *format, size_t groups, const float *scale,
                                const float *zero_point, qd_scaling *out, qd_error *err)
{
    const qd_scheme *scheme = &format->scheme;
    if (qd_is_block_convention(scheme->convention)) {
        *out = (qd_scaling){.scale = scale, .global_scale = format->blocks.global_scale};
        return qd_block_plan(arena, format, groups, scale, &out->plan, err);
    }
    qd_plan plan = qd_scheme_codes(scheme);
    float *derived =
        scheme->convention == QD_ONNX ? NULL : QD_TRY_NEW(qd_arena_alloc(arena, groups, sizeof(float), err));

    if (scheme->convention == QD_PYTORCH_QUANTIZATION) {
        for (size_t group = 0; group < groups; group++)
            derived[group] = scale[group] * plan.high;
        QD_TRY(check_overflow(groups, derived, "times the highest code it overflows float32; use a smaller one", err));
        return scaling_from_amax(arena, scheme, groups, derived, out, err);
    }
    if (scheme->convention == QD_PYTORCH) {
        for (size_t group = 0; group < groups; group++)
            derived[group] = 1 / scale[group];
        QD_TRY(check_overflow(groups, derived,
                              "its reciprocal overflows float32; use a larger one, or the convention onnx", err));
    }
    plan.factor = derived ? derived : scale;
    plan.divide_by_factor = !derived;
    plan.step = scale;
    if (!qd_dtype_is_float(scheme->dtype)) {
        /* Rounding a small negative number gives -0, which no integer code can hold. Adding the zero point, even
         * when it is 0, makes that +0, so fake quantization agrees with quantizing and then dequantizing. */
        plan.after = zero_point ? zero_point : QD_TRY_NEW(qd_arena_zeroed(arena, groups, sizeof(float), err));
        plan.zero = zero_point;
        plan.after_is_zero = !zero_point;
    }
    *out = (qd_scaling){.plan = plan, .scale = scale, .zero_point = zero_point};
    return QD_OK;
}

static inline float usable_scale(bool pytorch, float scale)
{
    if (pytorch)
        return qd_greater(scale, FLT_EPSILON);
    return scale == 0 ? 1 : scale;
}

static qd_status narrow_scales(qd_element element, size_t groups, float *scale, qd_error *err)
{
    if (element == QD_F32)
        return QD_OK;
    for (size_t group = 0; group < groups; group++)
        scale[group] = qd_round_scale(element, scale[group]);
    return check_overflow(groups, scale, "it overflows its type; choose scale_dtype=float32", err);
}

static qd_status derive_affine(const qd_quant_format *format, size_t groups, const float *min, const float *max,
                               float *scale, float *zero_point, qd_error *err)
{
    const qd_plan codes = qd_scheme_codes(&format->scheme);
    const bool pytorch = format->scheme.convention == QD_PYTORCH;
    for (size_t group = 0; group < groups; group++)
        scale[group] =
            usable_scale(pytorch, (qd_greater(max[group], 0) - qd_lesser(min[group], 0)) / (codes.high - codes.low));
    QD_TRY(
        check_overflow(groups, scale, "max - min overflows float32; use a narrower range, or a symmetric scheme", err));
    QD_TRY(narrow_scales(format->scale_element, groups, scale, err));
    for (size_t group = 0; group < groups; group++) {
        const float steps = qd_lesser(min[group], 0) / scale[group];
        const float zero = codes.low - (pytorch ? qd_round_small(steps) : steps);
        zero_point[group] = qd_nearest_code(&codes, zero);
    }
    return QD_OK;
}

float qd_symmetric_zero_point(const qd_scheme *scheme)
{
    const int bits = scheme->dtype.bits;
    if (scheme->dtype.kind != QD_DTYPE_UINT || scheme->is_unsigned)
        return 0;
    const bool one_lower = scheme->convention == QD_PYTORCH && bits != 8 && bits != 16;
    return (float)((1 << (bits - 1)) - one_lower);
}

/* The number that amax is divided by to give a symmetric scale: 127 for int8, or 127.5 as PyTorch does it. */
static float symmetric_steps(const qd_scheme *scheme)
{
    const qd_plan codes = qd_scheme_codes(scheme);
    if (scheme->convention == QD_PYTORCH && !scheme->is_unsigned)
        return (codes.high - codes.low) / 2;
    return codes.high - (scheme->convention == QD_PYTORCH_QUANTIZATION ? 0 : qd_symmetric_zero_point(scheme));
}

qd_status qd_scaling_from_magnitudes(qd_arena *arena, const qd_quant_format *format, size_t groups, float *amax,
                                     qd_scaling *out, qd_error *err)
{
    QD_TRY(qd_block_scales_from_amax(format, groups, amax, err));
    return qd_scaling_from_scale(arena, format, groups, amax, NULL, out, err);
}

qd_status qd_check_derivable(const qd_scheme *scheme, qd_error *err)
{
    if (scheme->symmetric || !qd_dtype_is_float(scheme->dtype))
        return QD_OK;
    return qd_fail(err, QD_INVALID, "symmetric",
                   "%s has no zero point to derive; leave this out, or choose an integer dtype",
                   qd_dtype_name(scheme->dtype));
}

qd_status qd_scaling_for_format(qd_arena *arena, const qd_quant_format *format, size_t groups, const float *min,
                                const float *max, qd_scaling *out, qd_error *err)
{
    const qd_scheme *scheme = &format->scheme;
    const bool affine = !scheme->symmetric && !scheme->is_unsigned;
    QD_TRY(qd_check_derivable(scheme, err));
    const float middle = qd_symmetric_zero_point(scheme);
    const bool has_zero_point = affine || middle != 0;
    float *scale = QD_TRY_NEW(qd_arena_alloc(arena, groups, (has_zero_point ? 2 : 1) * sizeof(float), err));
    float *zero_point = has_zero_point ? scale + groups : NULL;

    if (affine) {
        QD_TRY(derive_affine(format, groups, min, max, scale, zero_point, err));
        return qd_scaling_from_scale(arena, format, groups, scale, zero_point, out, err);
    }
    float *amax = scale;
    for (size_t group = 0; group < groups; group++)
        amax[group] = qd_greater(qd_greater(-min[group], max[group]), 0);
    if (qd_is_block_convention(scheme->convention))
        return qd_scaling_from_magnitudes(arena, format, groups, amax, out, err);
    if (scheme->convention == QD_PYTORCH_QUANTIZATION && format->scale_element == QD_F32)
        return scaling_from_amax(arena, scheme, groups, amax, out, err);

    const float steps = symmetric_steps(scheme);
    const bool pytorch = scheme->convention == QD_PYTORCH;
    for (size_t group = 0; group < groups; group++)
        scale[group] = usable_scale(pytorch, amax[group] / steps);
    QD_TRY(narrow_scales(format->scale_element, groups, scale, err));
    for (size_t group = 0; zero_point && group < groups; group++)
        zero_point[group] = middle;
    return qd_scaling_from_scale(arena, format, groups, scale, zero_point, out, err);
}

qd_status qd_scaling_tensors(qd_arena *arena, const qd_scheme *scheme, const qd_scaling *scaling, const qd_shape *shape,
                             qd_tensor *scale, qd_tensor *zero_point, qd_error *err)
{
    const size_t groups = qd_shape_count(shape);
    const qd_element element = qd_dtype_zero_point_element(scheme->dtype);
    const size_t size = qd_element_size(element);
    const float *scales = scaling->scale;
    if (scaling->borrows_scale)
        scales = QD_TRY_NEW(qd_arena_copy(arena, scaling->scale, groups, sizeof(float), err));
    void *zeros = QD_TRY_NEW(qd_arena_zeroed(arena, groups, size, err));
    for (size_t group = 0; scaling->zero_point && group < groups; group++) {
        const int32_t zero = (int32_t)scaling->zero_point[group];
        if (size == 1)
            ((uint8_t *)zeros)[group] = (uint8_t)zero;
        else
            ((uint16_t *)zeros)[group] = (uint16_t)zero;
    }
    *scale = (qd_tensor){QD_F32, *shape, scales};
    *zero_point = (qd_tensor){element, *shape, zeros};
    return QD_OK;
}
