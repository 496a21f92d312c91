/* TensorFlow's three fake_quant_with_min_max functions, and their gradients. */
#include <float.h>
#include <math.h>

#include "core/convert.h"
#include "core/dialects/support.h"
#include "core/dialects/tensorflow.h"

#define GREATEST_SUBNORMAL (FLT_MIN - FLT_TRUE_MIN)

/* A range after TensorFlow has "nudged" it: shifted it, at the same width, until 0 is exactly one of its levels. */
typedef struct nudged_range {
    float low, high;
    float step;
    /* TensorFlow computes this as the number of steps divided by max - min, which may differ from 1 / step in the last
     * bit. */
    float inverse_step;
} nudged_range;

static nudged_range nudge(float min, float max, const qd_tf_fake_scheme *scheme)
{
    const float lowest = scheme->narrow_range ? 1 : 0;
    const float highest = (float)((1 << scheme->num_bits) - 1);
    const float step = (max - min) / (highest - lowest);
    const float zero = roundf(fminf(fmaxf(lowest - min / step, lowest), highest));
    return (nudged_range){(lowest - zero) * step, (highest - zero) * step, step, (highest - lowest) / (max - min)};
}

/* TensorFlow treats the range 0 to 0 as variables that have not been trained yet. The output is then all zeros, and
 * every gradient passes. */
static bool is_unset(float min, float max)
{
    return min == 0 && max == 0;
}

static qd_status check_bound(const qd_context *context, const qd_tensor *bound, const char *field,
                             const qd_layout *layout, qd_error *err)
{
    if (qd_shape_equal(&bound->shape, &layout->group_shape))
        return qd_tensor_check_finite(context, bound, field, err);
    if (layout->group_shape.rank == 0)
        return qd_fail(err, QD_INVALID, field,
                       "has the shape %s; send one number, or use fake_quant_with_min_max_vars_per_channel",
                       qd_shape_text(&bound->shape).text);
    return qd_fail(err, QD_INVALID, field,
                   "has the shape %s; send a vector of %zu, one for each index along the last dimension of inputs",
                   qd_shape_text(&bound->shape).text, layout->groups);
}

static qd_status check_arguments(const qd_context *context, const qd_tf_ranged *inputs, const qd_tf_fake_scheme *scheme,
                                 qd_layout *layout, qd_error *err)
{
    const qd_shape *shape = &inputs->values.shape;
    *layout = qd_layout_whole(shape);
    if (scheme->kind == QD_TF_VARS_PER_CHANNEL) {
        if (shape->rank == 0)
            return qd_fail(err, QD_INVALID, "inputs", "is a scalar, which has no channels; send an array");
        QD_TRY(qd_layout_init(shape, 1, &(int){-1}, 0, layout, err));
    }
    QD_TRY(check_bound(context, &inputs->min, "min", layout, err));
    QD_TRY(check_bound(context, &inputs->max, "max", layout, err));

    const float *min = inputs->min.data, *max = inputs->max.data;
    if (scheme->kind == QD_TF_ARGS && *min >= *max)
        return qd_fail(err, QD_INVALID, "min", "%g is not below max, %g; send a smaller one", *min, *max);
    for (size_t i = 0; i < layout->groups; i++) {
        if (!isfinite(max[i] - min[i]))
            return qd_fail(err, QD_NOT_FINITE, "max", "the range from %g to %g overflows float32; send a narrower one",
                           min[i], max[i]);
    }
    return QD_OK;
}

qd_status qd_tf_fake_quant(const qd_context *context, const qd_tf_ranged *inputs, const qd_tf_fake_scheme *scheme,
                           qd_tensor *output, qd_error *err)
{
    qd_layout layout;
    QD_TRY(check_arguments(context, inputs, scheme, &layout, err));
    qd_terms terms;
    QD_TRY(qd_terms_new(context->arena, layout.groups, &terms, err));

    /* TensorFlow's _vars kernel divides by the step, and the other two multiply by its inverse. */
    const bool divides = scheme->kind == QD_TF_VARS;
    const float *min = inputs->min.data, *max = inputs->max.data;
    for (size_t i = 0; i < layout.groups; i++) {
        const nudged_range range =
            is_unset(min[i], max[i]) ? (nudged_range){0, 0, 1, 1} : nudge(min[i], max[i], scheme);
        if (layout.count > 0 && !isfinite(range.inverse_step))
            return qd_fail(err, QD_NOT_FINITE, "max", "the range from %g to %g is too thin to hold levels; widen it",
                           min[i], max[i]);
        terms.input_low[i] = range.low;
        terms.input_high[i] = range.high;
        terms.factor[i] = divides ? range.step : range.inverse_step;
        terms.before[i] = -floorf(-range.low * range.inverse_step + 0.5F);
        terms.step[i] = range.step;
    }
    const qd_plan plan = {
        .input_low = terms.input_low,
        .input_high = terms.input_high,
        .origin = terms.input_low,
        .factor = terms.factor,
        .before = terms.before,
        .step = terms.step,
        .divide_by_factor = divides,
        .rounding = QD_ROUND_HALF_UP,
        .low = -INFINITY,
        .high = INFINITY,
    };
    float *y = QD_TRY_NEW(qd_tensor_new(context->arena, QD_F32, &layout.shape, output, err));
    return qd_plan_fake_quantize(&(qd_plan_job){context, &plan, &layout, "inputs"}, &inputs->values, y, NULL, err);
}

qd_status qd_tf_fake_quant_gradient(const qd_context *context, const qd_tensor *gradients, const qd_tf_ranged *inputs,
                                    const qd_tf_fake_scheme *scheme, qd_tf_ranged *out, qd_error *err)
{
    qd_layout layout;
    QD_TRY(check_arguments(context, inputs, scheme, &layout, err));
    if (!qd_shape_equal(&gradients->shape, &layout.shape))
        return qd_fail(err, QD_INVALID, "gradients", "has the shape %s, and inputs %s; send the same shape",
                       qd_shape_text(&gradients->shape).text, qd_shape_text(&layout.shape).text);
    qd_terms terms;
    QD_TRY(qd_terms_new(context->arena, layout.groups, &terms, err));

    const float *min = inputs->min.data, *max = inputs->max.data;
    for (size_t i = 0; i < layout.groups; i++) {
        const nudged_range range = is_unset(min[i], max[i]) ? (nudged_range){.low = -INFINITY, .high = INFINITY}
                                                            : nudge(min[i], max[i], scheme);
        /* TensorFlow compares a subnormal input as 0, so a range that ends at 0 is extended to include the
         * subnormals. */
        terms.input_low[i] = range.low == 0 ? -GREATEST_SUBNORMAL : range.low;
        terms.input_high[i] = range.high == 0 ? GREATEST_SUBNORMAL : range.high;
    }
    const qd_plan plan = {.pass_low = terms.input_low, .pass_high = terms.input_high, .signed_zeros = true};
    const qd_sums sums = {scheme->kind == QD_TF_ARGS ? QD_SUM_NOTHING : QD_SUM_OUTSIDE, &out->min, &out->max};
    return qd_plan_gradient(&(qd_plan_job){context, &plan, &layout, "inputs"}, &inputs->values, gradients, &out->values,
                            sums, err);
}
