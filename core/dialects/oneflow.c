#include "core/dialects/oneflow.h"

#include <inttypes.h>
#include <math.h>

#include "core/convert.h"
#include "core/dialects/support.h"
#include "core/schemes/extremes.h"

enum { LEAST_SHIFT = -149, GREATEST_SHIFT = 127 }; /* The exponents of 2 that float32 can hold. */

static bool has_zero_point(const qd_oneflow_scheme *scheme)
{
    return scheme->affine && scheme->formula == QD_ONEFLOW_GOOGLE;
}

static float highest_code(const qd_oneflow_scheme *scheme)
{
    return (float)((1 << (has_zero_point(scheme) ? scheme->bits : scheme->bits - 1)) - 1);
}

/* quantization and fake_quantization */

static qd_status check_scale_tensor(const qd_context *context, const qd_tensor *tensor, const char *field,
                                    bool per_channel, const qd_shape *input, qd_error *err)
{
    const size_t count = qd_tensor_count(tensor);
    if (count == 0 || (per_channel && (input->rank == 0 || count != input->dims[0])))
        return qd_fail(err, QD_INVALID, field,
                       "has the shape %s, and input %s; send one scale and one zero point, or one of each for every "
                       "index along dimension 0",
                       qd_shape_text(&tensor->shape).text, qd_shape_text(input).text);
    return qd_tensor_check_finite(context, tensor, field, err);
}

static qd_status find_layout(const qd_context *context, const qd_shape *shape, const qd_oneflow_scheme *scheme,
                             const qd_oneflow_scales *scales, qd_layout *out, qd_error *err)
{
    const bool per_channel = qd_tensor_count(&scales->scale) > 1;
    QD_TRY(check_scale_tensor(context, &scales->scale, "scale", per_channel, shape, err));
    QD_TRY(check_scale_tensor(context, &scales->zero_point, "zero_point", per_channel, shape, err));
    if (per_channel && scheme->formula == QD_ONEFLOW_GOOGLE)
        return qd_layout_init(shape, 1, &(int){0}, 0, out, err);
    *out = qd_layout_whole(shape); /* Under cambricon, OneFlow uses the first exponent for every channel. */
    return QD_OK;
}

static qd_status read_scale(const qd_oneflow_scheme *scheme, float given, float *out, qd_error *err)
{
    if (scheme->formula == QD_ONEFLOW_GOOGLE) {
        *out = given;
        return given > 0 ? QD_OK : qd_fail(err, QD_INVALID, "scale", "holds %g; send numbers above 0", given);
    }
    const float shift = truncf(given);
    if (shift < LEAST_SHIFT || shift > GREATEST_SHIFT)
        return qd_fail(err, QD_INVALID, "scale", "is %g, and under cambricon it is an exponent of 2; send %d to %d",
                       given, LEAST_SHIFT, GREATEST_SHIFT);
    *out = ldexpf(1, (int)shift);
    return QD_OK;
}

/* OneFlow casts the rounded zero point to uint8, which on x86-64 takes it modulo 256. */
static float wrap_zero_point(float given)
{
    return (float)(uint8_t)(int)fmodf(roundf(given), 256);
}

qd_status qd_oneflow_quantize(const qd_context *context, const qd_tensor *input, const qd_oneflow_scheme *scheme,
                              const qd_oneflow_scales *scales, bool keep_codes, qd_tensor *output, qd_error *err)
{
    qd_layout layout;
    QD_TRY(find_layout(context, &input->shape, scheme, scales, &layout, err));
    qd_terms terms;
    QD_TRY(qd_terms_new(context->arena, layout.groups, &terms, err));

    const float *scale = scales->scale.data, *zero_point = scales->zero_point.data;
    for (size_t i = 0; i < layout.groups; i++) {
        QD_TRY(read_scale(scheme, scale[i], &terms.factor[i], err));
        terms.zero[i] = wrap_zero_point(zero_point[i]);
        terms.step[i] = keep_codes ? 1 : terms.factor[i];
    }
    const bool affine = has_zero_point(scheme);
    const qd_plan plan = {
        .factor = terms.factor,
        .before = affine ? terms.zero : NULL,
        .zero = affine && !keep_codes ? terms.zero : NULL,
        .step = terms.step,
        .divide_by_factor = true,
        .rounding = QD_ROUND_EVEN,
        .low = affine ? 0 : -highest_code(scheme) - 1,
        .high = highest_code(scheme),
    };
    float *y = QD_TRY_NEW(qd_tensor_new(context->arena, QD_F32, &input->shape, output, err));
    return qd_plan_fake_quantize(&(qd_plan_job){context, &plan, &layout, "input"}, input, y, NULL, err);
}

/* The observers */

static qd_status check_not_empty(const qd_tensor *input, qd_error *err)
{
    if (qd_tensor_count(input) == 0)
        return qd_fail(err, QD_INVALID, "input", "has no elements to observe; send at least one");
    return QD_OK;
}

/* Finds each group's minimum and maximum. For a scheme with no zero point, both are set to the greatest magnitude,
 * which is all that OneFlow's observers keep. */
static qd_status observe(const qd_context *context, const qd_layout *layout, const qd_tensor *input,
                         const qd_oneflow_scheme *scheme, qd_extremes *out, qd_error *err)
{
    QD_TRY(qd_extremes_of(context, layout, input, "input", out, err));
    if (!has_zero_point(scheme)) {
        for (size_t i = 0; i < layout->groups; i++)
            out->min[i] = out->max[i] = fmaxf(fabsf(out->min[i]), fabsf(out->max[i]));
    }
    return QD_OK;
}

static float scale_for(const qd_oneflow_scheme *scheme, float min, float max)
{
    /* OneFlow takes floor(log2(max)) in float32. Reading the float's exponent bits would differ for a number just below
     * a power of two, whose logarithm rounds up to an integer. */
    if (scheme->formula == QD_ONEFLOW_CAMBRICON)
        return floorf(log2f(max)) - (float)(scheme->bits - 2);
    return (scheme->affine ? max - min : max) / highest_code(scheme);
}

/* `round_zero_point` is a parameter because OneFlow's plain observer rounds a tie to even, and its moving-average
 * observer rounds it away from zero. */
static qd_status derive_scales(qd_arena *arena, const qd_oneflow_scheme *scheme, size_t groups,
                               const qd_extremes *range, float (*round_zero_point)(float), qd_oneflow_scales *out,
                               qd_error *err)
{
    const qd_shape shape = qd_vector_shape(groups);
    float *scale = QD_TRY_NEW(qd_tensor_new(arena, QD_F32, &shape, &out->scale, err));
    float *zero_point = QD_TRY_NEW(qd_tensor_new(arena, QD_F32, &shape, &out->zero_point, err));
    for (size_t i = 0; i < groups; i++) {
        const float min = range->min[i], max = range->max[i];
        scale[i] = scale_for(scheme, min, max);
        zero_point[i] = has_zero_point(scheme) ? -round_zero_point(min / scale[i]) : 0;
        if (!isfinite(scale[i]) || !isfinite(zero_point[i]))
            return qd_fail(err, QD_NOT_FINITE, "input",
                           "the observed range, %g to %g, gives no finite scale and zero point; send values that "
                           "differ, or use the formula google with the scheme symmetric",
                           min, max);
    }
    return QD_OK;
}

qd_status qd_oneflow_min_max_observer(const qd_context *context, const qd_tensor *input,
                                      const qd_oneflow_scheme *scheme, bool per_layer, qd_oneflow_scales *out,
                                      qd_error *err)
{
    QD_TRY(check_not_empty(input, err));
    qd_layout layout = qd_layout_whole(&input->shape);
    if (!per_layer) {
        if (scheme->formula == QD_ONEFLOW_CAMBRICON || input->shape.rank == 0)
            return qd_fail(err, QD_INVALID, "per_layer_quantization", "%s has no channels; leave it true",
                           input->shape.rank ? "cambricon" : "a scalar");
        QD_TRY(qd_layout_init(&input->shape, 1, &(int){0}, 0, &layout, err));
    }
    qd_extremes range;
    QD_TRY(observe(context, &layout, input, scheme, &range, err));
    return derive_scales(context->arena, scheme, layout.groups, &range, rintf, out, err);
}

static qd_status is_updating(const qd_context *context, const qd_oneflow_schedule *schedule, bool *out, qd_error *err)
{
    if (schedule->stop_update_after_iters < 1)
        return qd_fail(err, QD_INVALID, "stop_update_after_iters", "is %" PRId64 "; use 1 or more",
                       schedule->stop_update_after_iters);
    const qd_tensor *given = &schedule->current_train_step;
    double step = NAN;
    if (qd_tensor_count(given) == 1)
        qd_widen_to_doubles(context->kernels, given->element, 1, given->data, &step);
    if (!isfinite(step) || step != floor(step))
        return qd_fail(err, QD_INVALID, "current_train_step", "is not a single integer; send the number of this step");
    *out = schedule->training && step <= (double)schedule->stop_update_after_iters;
    return QD_OK;
}

/* OneFlow takes an average of 0 to mean that nothing has been observed yet, and starts again from `value`. */
static float blend(float average, float value, float momentum)
{
    return average == 0 ? value : average * momentum + value * (1 - momentum);
}

qd_status qd_oneflow_moving_average_observer(const qd_context *context, const qd_tensor *input,
                                             const qd_oneflow_scheme *scheme, const qd_oneflow_schedule *schedule,
                                             qd_oneflow_average *average, qd_oneflow_scales *out, qd_error *err)
{
    bool updating;
    QD_TRY(is_updating(context, schedule, &updating, err));
    float max, min;
    QD_TRY(qd_read_single(context, &average->moving_max, "moving_max", &max, err));
    QD_TRY(qd_read_single(context, &average->moving_min, "moving_min", &min, err));

    const qd_layout layout = qd_layout_whole(&input->shape);
    qd_extremes batch;
    QD_TRY(observe(context, &layout, input, scheme, &batch, err));
    if (updating) {
        QD_TRY(check_not_empty(input, err));
        max = blend(max, *batch.max, schedule->momentum);
        min = has_zero_point(scheme) ? blend(min, *batch.min, schedule->momentum) : max;
    }
    QD_TRY(derive_scales(context->arena, scheme, 1, &(qd_extremes){.min = &min, .max = &max}, roundf, out, err));
    const qd_shape one = qd_vector_shape(1);
    QD_TRY(qd_single_float(context->arena, &one, max, &average->moving_max, err));
    return qd_single_float(context->arena, &one, min, &average->moving_min, err);
}
