/* TensorFlow's quantize, dequantize and quantized_concat. Each operation on a range has the order and the precision,
 * float or double, that it has in TensorFlow, so rearranging a formula here would change bits of the result. */
#include <float.h>
#include <inttypes.h>
#include <math.h>

#include "core/convert.h"
#include "core/dialects/support.h"
#include "core/dialects/tensorflow.h"
#include "core/float_bits.h"

typedef struct interval {
    float low, high;
} interval;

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

static qd_status read_codes(const qd_context *context, const qd_tensor *given, qd_tf_type type, const char *field,
                            qd_tensor *out, qd_error *err)
{
    return qd_tensor_to_integers(context, given, types[type].element, field,
                                 "is no code of this type; give another T, or send integers", out, err);
}

/* quantize */

/* The plan that quantizes in the mode MIN_FIRST, which has only one group. `range` is not widened here. The plan points
 * into `terms`. */
static qd_plan to_min_first(qd_tf_type type, interval range, const qd_terms *terms)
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

static void find_scaled_terms(float lowest, float highest, size_t groups, const qd_terms *terms)
{
    for (size_t i = 0; i < groups; i++) {
        const float low = terms->input_low[i], high = terms->input_high[i];
        const float factor =
            fminf(lowest * low > 0 ? lowest / low : FLT_MAX, highest * high > 0 ? highest / high : FLT_MAX);
        terms->factor[i] = factor;
        /* With an unsigned type, `narrow_range` and a range whose top is 0, lowest / factor is 1 / FLT_MAX. That is
         * subnormal, and TensorFlow flushes subnormals to 0. */
        terms->input_low[i] = fabsf(lowest / factor) < FLT_MIN ? 0 : lowest / factor;
        terms->input_high[i] = highest / factor;
    }
}

/* Reads each group's range from `terms->input_low` and `terms->input_high`. What those arrays hold afterwards is
 * returned to the caller as output_min and output_max. */
static qd_plan to_codes(const qd_tf_scheme *scheme, size_t groups, const qd_terms *terms)
{
    if (scheme->mode == QD_TF_MIN_FIRST)
        return to_min_first(scheme->type, (interval){*terms->input_low, *terms->input_high}, terms);

    const type_traits *type = &types[scheme->type];
    qd_plan plan = plan_for_codes(scheme->type);
    plan.input_low = terms->input_low;
    plan.input_high = terms->input_high;
    plan.factor = terms->factor;
    if (scheme->mode == QD_TF_SCALED) {
        find_scaled_terms(lowest_used_code(scheme), type->high, groups, terms);
        plan.rounding = scheme->round_mode == QD_TF_HALF_TO_EVEN ? QD_ROUND_EVEN : QD_ROUND_AWAY;
        return plan;
    }
    for (size_t i = 0; i < groups; i++) {
        terms->factor[i] = divide_in_double(type->steps, terms->input_high[i] - terms->input_low[i]);
        terms->before[i] = type->low;
    }
    plan.origin = terms->input_low;
    if (type->low < 0)
        plan.before = terms->before;
    else
        plan.rounding = QD_ROUND_HALF_UP;
    return plan;
}

/* TensorFlow stretches a range to include 0. It also raises the top until the width is at least
 * `ensure_minimum_range` times the largest of 1, |min| and |max|. */
static qd_status widen_ranges(const qd_tf_ranged *input, const qd_tf_scheme *scheme, size_t groups,
                              const qd_terms *terms, qd_error *err)
{
    const float *min = input->min.data, *max = input->max.data;
    for (size_t i = 0; i < groups; i++) {
        if (max[i] < min[i])
            return qd_fail(err, QD_INVALID, "max_range", "%g is below min_range, %g; swap them", max[i], min[i]);
        const float low = min[i] < 0 ? min[i] : 0;
        const float gap = fmaxf(1, fmaxf(fabsf(min[i]), fabsf(max[i]))) * scheme->ensure_minimum_range;
        const float high = fmaxf(max[i], low + gap);
        terms->input_low[i] = low;
        terms->input_high[i] = high > 0 ? high : 0;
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
    QD_TRY(check_bound(context, &input->min, "min_range", scheme->has_axis, layout.groups, err));
    QD_TRY(check_bound(context, &input->max, "max_range", scheme->has_axis, layout.groups, err));

    qd_terms terms;
    QD_TRY(qd_terms_new(context->arena, layout.groups, &terms, err));
    QD_TRY(widen_ranges(input, scheme, layout.groups, &terms, err));
    const qd_plan plan = to_codes(scheme, layout.groups, &terms);
    QD_TRY(check_terms(&layout, &terms, err));

    out->min = (qd_tensor){QD_F32, layout.group_shape, terms.input_low};
    out->max = (qd_tensor){QD_F32, layout.group_shape, terms.input_high};
    void *codes = QD_TRY_NEW(qd_tensor_new(context->arena, plan.codes, &layout.shape, &out->values, err));
    return qd_plan_quantize(&(qd_plan_job){context, &plan, &layout, "input"}, &input->values, codes, NULL, err);
}

/* dequantize. Like TensorFlow's, it neither widens the range nor refuses a reversed one. */

static qd_plan from_min_first(qd_tf_type type, interval range, const qd_terms *terms)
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
        return from_min_first(scheme->type, (interval){*min, *max}, terms);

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

/* If a result is not finite, the error names `range_field`, the argument with the range. */
static qd_status decode(const qd_plan_job *job, const void *codes, const char *range_field, float *output,
                        qd_error *err)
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
    QD_TRY(check_bound(context, &input->min, "min_range", layout.groups != 1, layout.groups, err));
    QD_TRY(check_bound(context, &input->max, "max_range", layout.groups != 1, layout.groups, err));
    qd_tensor codes;
    QD_TRY(read_codes(context, &input->values, scheme->type, "input", &codes, err));

    qd_terms terms;
    QD_TRY(qd_terms_new(context->arena, layout.groups, &terms, err));
    const qd_plan plan = from_codes(input, scheme, layout.groups, &terms);
    float *y = QD_TRY_NEW(qd_tensor_new(context->arena, QD_F32, &layout.shape, output, err));
    QD_TRY(decode(&(qd_plan_job){context, &plan, &layout, "input"}, codes.data, "max_range", y, err));
    if (!scheme->to_bfloat16)
        return QD_OK;
    for (size_t i = 0; i < layout.count; i++)
        y[i] = qd_float_from_bits((uint32_t)qd_bfloat16_bits(y[i]) << 16);
    return qd_tensor_check_finite(context, output, "output", err);
}

/* quantized_concat. Each input tensor, or "piece", is requantized to one common range, and then the pieces are joined.
 */

/* The state of one call. The output is treated as a matrix, with a row for each combination of indices before
 * `concat_dim`. Each piece supplies a consecutive part of every row. */
typedef struct joining {
    const qd_context *context;
    qd_tf_type type;
    interval range;
    qd_terms terms;
    float *numbers; /* This and `codes` are scratch space, with room for the largest piece. */
    void *codes;
    uint8_t *next; /* Where the next piece starts in the first row of the output. */
    size_t rows;
    size_t row_size;
} joining;

static qd_status joined_shape(const qd_tf_ranged *pieces, size_t count, int64_t concat_dim, qd_shape *out,
                              qd_error *err)
{
    const qd_shape *first = &pieces[0].values.shape;
    if (first->rank == 0)
        return qd_fail(err, QD_INVALID, "values", "scalars cannot be joined; send a list of arrays");
    if (concat_dim < 0 || concat_dim >= (int64_t)first->rank)
        return qd_fail(err, QD_INVALID, "concat_dim", "is %" PRId64 ", but the tensors have rank %zu; use 0 to %zu",
                       concat_dim, first->rank, first->rank - 1);
    *out = *first;
    for (size_t i = 1; i < count; i++) {
        const qd_shape *shape = &pieces[i].values.shape;
        qd_shape expected = *first;
        if (shape->rank == first->rank)
            expected.dims[concat_dim] = shape->dims[concat_dim];
        if (!qd_shape_equal(shape, &expected))
            return qd_fail(err, QD_INVALID, "values",
                           "tensor %zu has the shape %s, and the first %s; they may differ only along concat_dim", i,
                           qd_shape_text(shape).text, qd_shape_text(first).text);
        /* Both lengths have passed qd_shape_check, so their sum does not overflow. */
        out->dims[concat_dim] += shape->dims[concat_dim];
        QD_TRY(qd_shape_check(out, "values", err));
    }
    return QD_OK;
}

/* As in TensorFlow, the common range covers every piece's range and starts at or below 0. For the signed type, qint32,
 * it is also made symmetric. */
static qd_status joined_range(const qd_context *context, const qd_tf_ranged *pieces, size_t count, qd_tf_type type,
                              interval *out, qd_error *err)
{
    *out = (interval){0, -INFINITY};
    for (size_t i = 0; i < count; i++) {
        float min, max;
        QD_TRY(qd_read_single(context, &pieces[i].min, "input_mins", &min, err));
        QD_TRY(qd_read_single(context, &pieces[i].max, "input_maxes", &max, err));
        out->low = min < out->low ? min : out->low;
        out->high = max > out->high ? max : out->high;
    }
    if (type == QD_TF_QINT32) {
        const float reach = fmaxf(fabsf(out->low), fabsf(out->high));
        *out = (interval){-reach, reach};
    }
    return QD_OK;
}

/* Converts `codes` from `range` to the common range, by dequantizing and quantizing again in the mode MIN_FIRST.
 * Afterwards `codes` points into the scratch space. */
static qd_status requantize(const joining *join, interval range, qd_tensor *codes, qd_error *err)
{
    const qd_layout layout = qd_layout_whole(&codes->shape);
    const qd_plan back = from_min_first(join->type, range, &join->terms);
    QD_TRY(decode(&(qd_plan_job){join->context, &back, &layout, "values"}, codes->data, "input_maxes", join->numbers,
                  err));

    const qd_plan forth = to_min_first(join->type, join->range, &join->terms);
    const qd_tensor numbers = {QD_F32, codes->shape, join->numbers};
    codes->data = join->codes;
    return qd_plan_quantize(&(qd_plan_job){join->context, &forth, &layout, "values"}, &numbers, join->codes, NULL, err);
}

static qd_status add_piece(joining *join, const qd_tf_ranged *piece, qd_error *err)
{
    if (qd_tensor_count(&piece->values) == 0)
        return QD_OK;
    qd_tensor codes;
    QD_TRY(read_codes(join->context, &piece->values, join->type, "values", &codes, err));
    const interval range = {*(const float *)piece->min.data, *(const float *)piece->max.data};
    if (range.low != join->range.low || range.high != join->range.high)
        QD_TRY(requantize(join, range, &codes, err));

    const size_t size = qd_tensor_size(&codes) / join->rows;
    for (size_t row = 0; row < join->rows; row++)
        memcpy(join->next + row * join->row_size, (const uint8_t *)codes.data + row * size, size);
    join->next += size;
    return QD_OK;
}

qd_status qd_tf_quantized_concat(const qd_context *context, const qd_tf_ranged *pieces, size_t count, qd_tf_type type,
                                 int64_t concat_dim, qd_tf_ranged *out, qd_error *err)
{
    if (count < 2)
        return qd_fail(err, QD_INVALID, "values", "needs two or more tensors, and has %zu; send a longer list", count);
    if (type != QD_TF_QUINT8 && type != QD_TF_QINT32)
        return qd_fail(err, QD_INVALID, "T", "TensorFlow joins only quint8 and qint32; use one of those");
    qd_shape shape;
    QD_TRY(joined_shape(pieces, count, concat_dim, &shape, err));
    joining join = {.context = context, .type = type, .rows = 1};
    QD_TRY(joined_range(context, pieces, count, type, &join.range, err));
    size_t largest = 0;
    for (size_t i = 0; i < count; i++)
        largest = qd_max_size(largest, qd_tensor_count(&pieces[i].values));
    join.numbers = QD_TRY_NEW(qd_arena_alloc(context->arena, largest, sizeof(float), err));
    join.codes = QD_TRY_NEW(qd_arena_alloc(context->arena, largest, qd_element_size(types[type].element), err));
    QD_TRY(qd_terms_new(context->arena, 1, &join.terms, err));

    join.next = QD_TRY_NEW(qd_tensor_new(context->arena, types[type].element, &shape, &out->values, err));
    /* A length of 0 counts as 1, to avoid dividing by zero. Every piece is then empty, and add_piece skips it. */
    for (int64_t i = 0; i < concat_dim; i++)
        join.rows *= qd_max_size(shape.dims[i], 1);
    join.row_size = qd_tensor_size(&out->values) / join.rows;
    for (size_t i = 0; i < count; i++)
        QD_TRY(add_piece(&join, &pieces[i], err));

    const qd_shape scalar = {0};
    QD_TRY(qd_single_float(context->arena, &scalar, join.range.low, &out->min, err));
    return qd_single_float(context->arena, &scalar, join.range.high, &out->max, err);
}
