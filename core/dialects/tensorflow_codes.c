/* TensorFlow's quantize and dequantize. Each operation on a range has the order and the precision, float or double,
 * that it has in TensorFlow, so rearranging a formula here would change bits of the result. */
#include "core/dialects/tensorflow_codes.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

#include "core/convert.h"
#include "core/float_bits.h"

typedef struct type_traits {
    qd_element element;
    float low, high; /* The lowest and highest code. As a float, qint32's highest rounds to 2^31, as in TensorFlow. */
    double steps;    /* The highest code minus the lowest, exactly. */
} type_traits;

static const type_traits types[] = {
    [QD_TF_QUINT8] = {QD_U8, 0, UINT8_MAX, UINT8_MAX},
    [QD_TF_QINT8] = {QD_I8, INT8_MIN, INT8_MAX, UINT8_MAX},
    [QD_TF_QUINT16] = {QD_U16, 0, UINT16_MAX, UINT16_MAX},
    [QD_TF_QINT16] = {QD_I16, INT16_MIN, INT16_MAX, UINT16_MAX},
    [QD_TF_QINT32] = {QD_I32, -0x1p31F, 0x1p31F, UINT32_MAX},
};

qd_element qd_tf_element(qd_tf_type type)
{
    return types[type].element;
}

bool qd_tf_type_of(qd_element element, qd_tf_type *out)
{
    for (size_t i = 0; i < QD_COUNT(types); i++) {
        if (types[i].element == element) {
            *out = (qd_tf_type)i;
            return true;
        }
    }
    return false;
}

static float divide_in_double(double a, double b)
{
    return (float)(a / b);
}

static float lowest_used_code(const qd_tf_scheme *scheme)
{
    return types[scheme->type].low + (scheme->narrow_range ? 1.0F : 0.0F);
}

static qd_plan plan_for_codes(qd_tf_type type)
{
    return (qd_plan){
        .rounding = QD_ROUND_AWAY, .low = types[type].low, .high = types[type].high, .codes = types[type].element};
}

/* Checking the arguments */

static qd_status find_layout(const qd_shape *shape, const qd_tf_scheme *scheme, qd_layout *out, qd_error *err)
{
    *out = qd_layout_whole(shape);
    if (!scheme->has_axis)
        return QD_OK;
    const int64_t rank = (int64_t)shape->rank;
    if (rank == 0 || scheme->axis >= rank)
        return qd_fail(err, QD_INVALID, "axis", "is %" PRId64 ", but input has the shape %s; %s", scheme->axis,
                       qd_shape_text(shape).text, rank ? "name one of its dimensions" : "leave it out");
    const int axis = (int)((scheme->axis % rank + rank) % rank);
    if (shape->dims[axis] == 1)
        return QD_OK; /* TensorFlow treats an axis of length 1 as no axis, and returns the range as scalars. */
    if (scheme->mode == QD_TF_MIN_FIRST)
        return qd_fail(err, QD_INVALID, "mode", "MIN_FIRST takes one range only; leave axis out, or use another mode");
    return qd_layout_init(shape, 1, &axis, 0, out, err);
}

static qd_status check_bound(const qd_context *context, const qd_tensor *bound, const char *field, bool needs_vector,
                             size_t groups, qd_error *err)
{
    const qd_shape vector = qd_vector_shape(groups);
    if (needs_vector && !qd_shape_equal(&bound->shape, &vector))
        return qd_fail(err, QD_INVALID, field, "has the shape %s; send a vector of %zu, one for each index along axis",
                       qd_shape_text(&bound->shape).text, groups);
    if (qd_tensor_count(bound) != groups)
        return qd_fail(err, QD_INVALID, field, "has the shape %s; send one number, or name the axis that it runs along",
                       qd_shape_text(&bound->shape).text);
    return qd_tensor_check_finite(context, bound, field, err);
}

static qd_status check_bounds(const qd_context *context, const qd_tf_ranged *input, bool needs_vectors, size_t groups,
                              qd_error *err)
{
    QD_TRY(check_bound(context, &input->min, "min_range", needs_vectors, groups, err));
    return check_bound(context, &input->max, "max_range", needs_vectors, groups, err);
}

/* quantize */

/* TensorFlow stretches the range to include 0. It also raises the top until the width is at least
 * `ensure_minimum_range` times the largest of 1, |min| and |max|. */
static qd_tf_interval widen_range(float min, float max, float ensure_minimum_range)
{
    const float low = min < 0 ? min : 0;
    const float gap = fmaxf(1, fmaxf(fabsf(min), fabsf(max))) * ensure_minimum_range;
    const float high = fmaxf(max, low + gap);
    return (qd_tf_interval){low, high > 0 ? high : 0};
}

qd_plan qd_tf_to_min_first(qd_tf_type type, qd_tf_interval range, const qd_terms *terms)
{
    *terms->factor = range.high == range.low ? 0 : divide_in_double(types[type].steps, range.high - range.low);
    *terms->after = -(roundf(range.low * *terms->factor) - types[type].low);

    qd_plan plan = plan_for_codes(type);
    plan.factor = terms->factor;
    plan.after = terms->after;
    /* In this mode TensorFlow clamps qint32 to the largest float below 2^31, which is 2147483520. */
    if (type == QD_TF_QINT32)
        plan.high = nextafterf(plan.high, 0);
    return plan;
}

/* to_min_combined and to_scaled read each group's range from `terms->input_low` and `terms->input_high`. What those
 * arrays hold afterwards is returned to the caller as output_min and output_max. */
static qd_plan to_min_combined(qd_tf_type type, size_t groups, const qd_terms *terms)
{
    for (size_t i = 0; i < groups; i++) {
        terms->factor[i] = divide_in_double(types[type].steps, terms->input_high[i] - terms->input_low[i]);
        terms->before[i] = types[type].low;
    }
    qd_plan plan = plan_for_codes(type);
    plan.input_low = plan.origin = terms->input_low;
    plan.input_high = terms->input_high;
    plan.factor = terms->factor;
    if (types[type].low < 0)
        plan.before = terms->before;
    else
        plan.rounding = QD_ROUND_HALF_UP;
    return plan;
}

static qd_plan to_scaled(const qd_tf_scheme *scheme, size_t groups, const qd_terms *terms)
{
    const float lowest = lowest_used_code(scheme), highest = types[scheme->type].high;
    for (size_t i = 0; i < groups; i++) {
        const float low = terms->input_low[i], high = terms->input_high[i];
        const float factor =
            fminf(lowest * low > 0 ? lowest / low : FLT_MAX, highest * high > 0 ? highest / high : FLT_MAX);
        terms->factor[i] = factor;
        /* An unsigned narrow range that ends at 0 makes this 1 / FLT_MAX. That is subnormal, and TensorFlow flushes
         * subnormals to 0. */
        terms->input_low[i] = fabsf(lowest / factor) < FLT_MIN ? 0 : lowest / factor;
        terms->input_high[i] = highest / factor;
    }
    qd_plan plan = plan_for_codes(scheme->type);
    plan.input_low = terms->input_low;
    plan.input_high = terms->input_high;
    plan.factor = terms->factor;
    if (scheme->round_mode == QD_TF_HALF_TO_EVEN)
        plan.rounding = QD_ROUND_EVEN;
    return plan;
}

static qd_plan to_codes(const qd_tf_scheme *scheme, size_t groups, const qd_terms *terms)
{
    if (scheme->mode == QD_TF_MIN_FIRST)
        return qd_tf_to_min_first(scheme->type, (qd_tf_interval){*terms->input_low, *terms->input_high}, terms);
    return scheme->mode == QD_TF_SCALED ? to_scaled(scheme, groups, terms)
                                        : to_min_combined(scheme->type, groups, terms);
}

static qd_status widen_ranges(const qd_tf_ranged *input, const qd_tf_scheme *scheme, size_t groups,
                              const qd_terms *terms, qd_error *err)
{
    const float *min = input->min.data, *max = input->max.data;
    for (size_t i = 0; i < groups; i++) {
        if (max[i] < min[i])
            return qd_fail(err, QD_INVALID, "max_range", "%g is below min_range, %g; swap them", max[i], min[i]);
        const qd_tf_interval range = widen_range(min[i], max[i], scheme->ensure_minimum_range);
        terms->input_low[i] = range.low;
        terms->input_high[i] = range.high;
    }
    return QD_OK;
}

static qd_status check_terms(const qd_layout *layout, const qd_terms *terms, qd_error *err)
{
    for (size_t i = 0; i < layout->groups; i++) {
        if (!isfinite(terms->input_low[i]) || !isfinite(terms->input_high[i]))
            return qd_fail(err, QD_NOT_FINITE, "max_range",
                           "the range overflows float32 once it is widened; send a narrower one");
        if (layout->count > 0 && !isfinite(terms->factor[i]))
            return qd_fail(err, QD_NOT_FINITE, "max_range",
                           "the range is too thin to divide into codes; widen it, or raise ensure_minimum_range");
    }
    return QD_OK;
}

qd_status qd_tf_quantize(const qd_context *context, const qd_tf_ranged *input, const qd_tf_scheme *scheme,
                         qd_tf_ranged *out, qd_error *err)
{
    if (scheme->round_mode == QD_TF_HALF_TO_EVEN && scheme->mode != QD_TF_SCALED)
        return qd_fail(err, QD_INVALID, "round_mode", "HALF_TO_EVEN needs the mode SCALED; change one of the two");
    qd_layout layout;
    QD_TRY(find_layout(&input->values.shape, scheme, &layout, err));
    QD_TRY(check_bounds(context, input, scheme->has_axis, layout.groups, err));

    qd_terms terms;
    QD_TRY(qd_terms_new(context->arena, layout.groups, &terms, err));
    QD_TRY(widen_ranges(input, scheme, layout.groups, &terms, err));
    const qd_plan plan = to_codes(scheme, layout.groups, &terms);
    QD_TRY(check_terms(&layout, &terms, err));

    out->min = (qd_tensor){QD_F32, layout.group_shape, terms.input_low};
    out->max = (qd_tensor){QD_F32, layout.group_shape, terms.input_high};
    void *codes = qd_tensor_new(context->arena, plan.codes, &layout.shape, &out->values, err);
    if (!codes)
        return qd_failure(err);
    return qd_plan_quantize(&(qd_plan_job){context, &plan, &layout, "input"}, &input->values, codes, NULL, err);
}

/* dequantize. Like TensorFlow's, it neither widens the range nor refuses a reversed one. */

qd_plan qd_tf_from_min_first(qd_tf_type type, qd_tf_interval range, const qd_terms *terms)
{
    const float step = divide_in_double(range.high - range.low, types[type].steps);
    const float lowest_value = range.high == range.low ? range.low : roundf(range.low / step) * step;
    *terms->step = step;
    *terms->base = lowest_value - types[type].low * step;

    qd_plan plan = plan_for_codes(type);
    plan.step = terms->step;
    plan.base = terms->base;
    return plan;
}

static qd_plan from_codes(const qd_tf_ranged *input, const qd_tf_scheme *scheme, size_t groups, const qd_terms *terms)
{
    const float *min = input->min.data, *max = input->max.data;
    if (scheme->mode == QD_TF_MIN_FIRST)
        return qd_tf_from_min_first(scheme->type, (qd_tf_interval){*min, *max}, terms);

    const type_traits *type = &types[scheme->type];
    qd_plan plan = plan_for_codes(scheme->type);
    plan.step = terms->step;
    if (scheme->mode == QD_TF_SCALED) {
        for (size_t i = 0; i < groups; i++) {
            const float above = max[i] / type->high;
            const float below = type->low < 0 ? min[i] / lowest_used_code(scheme) : above;
            terms->step[i] = below < above ? above : below;
        }
        return plan;
    }
    for (size_t i = 0; i < groups; i++) {
        terms->zero[i] = type->low;
        terms->step[i] = (max[i] - min[i]) / (float)type->steps;
    }
    plan.zero = terms->zero;
    plan.base = min;
    return plan;
}

qd_status qd_tf_decode(const qd_plan_job *job, const void *codes, const char *range_field, float *output, qd_error *err)
{
    /* Integer codes are always finite, so a result that is not finite must be the fault of the range. */
    const qd_status status = qd_plan_dequantize(job, codes, output, err);
    if (status != QD_NOT_FINITE)
        return status;
    return qd_fail(err, QD_NOT_FINITE, range_field,
                   "the range is too wide or too thin for float32 to hold its codes' values; send another");
}

qd_status qd_tf_dequantize(const qd_context *context, const qd_tf_ranged *input, const qd_tf_scheme *scheme,
                           qd_tensor *output, qd_error *err)
{
    if (scheme->to_bfloat16 && scheme->mode != QD_TF_MIN_COMBINED)
        return qd_fail(err, QD_INVALID, "dtype", "bfloat16 needs the mode MIN_COMBINED; change one of the two");
    qd_layout layout;
    QD_TRY(find_layout(&input->values.shape, scheme, &layout, err));
    QD_TRY(check_bounds(context, input, layout.groups != 1, layout.groups, err));
    qd_tensor codes;
    QD_TRY(qd_tensor_to_integers(context, &input->values, qd_tf_element(scheme->type), "input", QD_NO_TF_CODE, &codes,
                                 err));

    qd_terms terms;
    QD_TRY(qd_terms_new(context->arena, layout.groups, &terms, err));
    const qd_plan plan = from_codes(input, scheme, layout.groups, &terms);
    float *y = qd_tensor_new(context->arena, QD_F32, &layout.shape, output, err);
    if (!y)
        return qd_failure(err);
    QD_TRY(qd_tf_decode(&(qd_plan_job){context, &plan, &layout, "input"}, codes.data, "max_range", y, err));
    if (!scheme->to_bfloat16)
        return QD_OK;
    for (size_t i = 0; i < layout.count; i++)
        y[i] = qd_float_from_bits((uint32_t)qd_bfloat16_bits(y[i]) << 16);
    return qd_tensor_check_finite(context, output, "output", err);
}
