#include "core/schemes/range.h"

#include <stdio.h>

#include "core/convert.h"
#include "core/kernels/kernels.h"
#include "core/schemes/block_scales.h"
#include "core/schemes/extremes.h"

const qd_tensor *qd_range_first(const qd_range *range, const char **field)
{
    if (!range)
        return NULL;
    const qd_tensor *tensors[] = {range->scale, range->amax, range->min, range->max, range->zero_point};
    static const char *const names[] = {"scale", "amax", "min", "max", "zero_point"};
    for (size_t i = 0; i < QD_COUNT(tensors); i++) {
        if (tensors[i]) {
            *field = names[i];
            return tensors[i];
        }
    }
    return NULL;
}

static qd_status check_sources(const qd_range *range, qd_error *err)
{
    const bool has_bounds = range->min || range->max;
    if ((range->scale != NULL) + (range->amax != NULL) + has_bounds > 1)
        return qd_fail(err, QD_INVALID, range->scale ? "scale" : "amax",
                       "cannot go with %s; give only one of scale, amax, or min and max",
                       has_bounds ? "min or max" : "amax");
    if (range->zero_point && !range->scale)
        return qd_fail(err, QD_INVALID, "zero_point", "needs a scale; give both, or symmetric=false to derive both");
    if (has_bounds && !(range->min && range->max))
        return qd_fail(err, QD_INVALID, range->min ? "max" : "min", "is missing; give both min and max, or amax");
    return QD_OK;
}

/* Checks that `tensor` has one finite value for each group, and gives the values as floats. */
static qd_status read_floats(const qd_context *context, const qd_tensor *tensor, const qd_shape *shape,
                             const char *field, const float **out, qd_error *err)
{
    static const float none = 0;
    QD_TRY(qd_shape_check(&tensor->shape, field, err));
    /* With a single group or none, values cannot be matched to the wrong groups, so their shape does not matter. */
    const bool is_plain = qd_shape_count(shape) <= 1 && qd_tensor_count(tensor) == qd_shape_count(shape);
    if (!is_plain && !qd_shape_equal(&tensor->shape, shape)) {
        if (shape->rank == 0)
            return qd_fail(err, QD_INVALID, field,
                           "has shape %s, but one scale covers the whole tensor; send one number, or give axis",
                           qd_shape_text(&tensor->shape).text);
        return qd_fail(err, QD_INVALID, field,
                       "has shape %s, but needs %s, one value for each group; check it, axis and block_size",
                       qd_shape_text(&tensor->shape).text, qd_shape_text(shape).text);
    }
    QD_TRY(qd_tensor_check_finite(context, tensor, field, err));
    qd_tensor floats;
    QD_TRY(qd_tensor_to_floats(context, tensor, &floats, err));
    *out = floats.data ? floats.data : &none;
    return QD_OK;
}

/* A value and its place, for a message: "-1 at [2]", or just "-1" for a scalar. */
typedef struct value_label {
    char text[sizeof(qd_label) + 32];
} value_label;

static value_label describe(const qd_tensor *tensor, size_t at, double value)
{
    value_label label;
    if (tensor->shape.rank == 0)
        snprintf(label.text, sizeof label.text, "%.9g", value);
    else
        snprintf(label.text, sizeof label.text, "%.9g at %s", value, qd_index_text(&tensor->shape, at).text);
    return label;
}

static qd_status check_zero_points(const qd_scheme *scheme, const qd_tensor *tensor, const float *floats, qd_error *err)
{
    const qd_plan codes = qd_scheme_codes(scheme);
    const bool is_float = qd_dtype_is_float(scheme->dtype);
    const bool only_zero = is_float || scheme->convention == QD_PYTORCH_QUANTIZATION;
    const size_t count = qd_tensor_count(tensor);
    for (size_t at = 0; at < count; at++) {
        const double zero = tensor->element == QD_F64 ? ((const double *)tensor->data)[at] : floats[at];
        if (only_zero && zero != 0)
            return qd_fail(err, QD_INVALID, "zero_point", "%s is not 0, the only one that %s has; leave it out",
                           describe(tensor, at, zero).text,
                           is_float ? qd_dtype_name(scheme->dtype) : "pytorch_quantization");
        if (zero < codes.low || zero > codes.high || zero != (int)zero)
            return qd_fail(err, QD_INVALID, "zero_point",
                           "%s is not a code of %s; send an integer from %g to %g, or another dtype",
                           describe(tensor, at, zero).text, qd_dtype_name(scheme->dtype), codes.low, codes.high);
    }
    return QD_OK;
}

qd_status qd_range_read_scale(const qd_context *context, const qd_scheme *scheme, const qd_range *range,
                              const qd_shape *shape, const float **scale, const float **zero_point, qd_error *err)
{
    QD_TRY(read_floats(context, range->scale, shape, "scale", scale, err));
    const size_t groups = qd_shape_count(shape);
    /* There may be millions of scales, and the compiler vectorizes only a loop that never returns early. So this
     * loop finds whether any is wrong, and the next finds which. */
    int has_fault = 0;
    for (size_t at = 0; at < groups; at++)
        has_fault |= (*scale)[at] <= 0;
    for (size_t at = 0; has_fault && at < groups; at++) {
        if ((*scale)[at] <= 0)
            return qd_fail(err, QD_INVALID, "scale", "%s is not above 0; send a positive float32%s",
                           describe(range->scale, at, (*scale)[at]).text,
                           (*scale)[at] < 0 ? ", or to dequantize a solved weight, say signed_scales=true" : "");
    }
    for (size_t at = 0; qd_dtype_is_block_scaled(scheme->dtype) && at < groups; at++) {
        if (!qd_is_block_scale(scheme->dtype, (*scale)[at]))
            return qd_fail(err, QD_INVALID, "scale", "%s is not a block scale of %s; send %s",
                           describe(range->scale, at, (*scale)[at]).text, qd_dtype_name(scheme->dtype),
                           qd_dtype_is_mx(scheme->dtype) ? "a power of two from 2^-127 to 2^127, not its exponent"
                                                         : "a value of float8_e4m3fn, not its bits");
    }
    *zero_point = NULL;
    if (!range->zero_point)
        return QD_OK;
    const float *given = NULL;
    QD_TRY(read_floats(context, range->zero_point, shape, "zero_point", &given, err));
    QD_TRY(check_zero_points(scheme, range->zero_point, given, err));
    for (size_t at = 0; at < groups && !*zero_point; at++) {
        if (given[at] != 0)
            *zero_point = given;
    }
    return QD_OK;
}

static qd_status read_amax(const qd_context *context, const qd_tensor *tensor, const qd_shape *shape, const float **min,
                           const float **max, qd_error *err)
{
    QD_TRY(read_floats(context, tensor, shape, "amax", max, err));
    const size_t groups = qd_shape_count(shape);
    float *negated = QD_TRY_NEW(qd_arena_alloc(context->arena, groups, sizeof(float), err));
    for (size_t at = 0; at < groups; at++) {
        if ((*max)[at] < 0)
            return qd_fail(err, QD_INVALID, "amax", "%s is negative; send the largest magnitude",
                           describe(tensor, at, (*max)[at]).text);
        negated[at] = -(*max)[at];
    }
    *min = negated;
    return QD_OK;
}

static qd_status refuse_negative(const char *field, const qd_tensor *tensor, size_t at, float value, qd_error *err)
{
    return qd_fail(err, QD_UNUSABLE, field,
                   "%s is negative, and the scheme is unsigned; choose a signed dtype, or one with a zero point",
                   describe(tensor, at, value).text);
}

/* Gives each group's least and greatest value, from a range that has `amax`, or `min` and `max`. */
static qd_status read_bounds(const qd_context *context, const qd_scheme *scheme, const qd_range *range,
                             const qd_shape *shape, const float **min, const float **max, qd_error *err)
{
    if (range->amax)
        return read_amax(context, range->amax, shape, min, max, err);
    QD_TRY(read_floats(context, range->min, shape, "min", min, err));
    QD_TRY(read_floats(context, range->max, shape, "max", max, err));
    const size_t groups = qd_shape_count(shape);
    for (size_t at = 0; at < groups; at++) {
        if ((*min)[at] > (*max)[at])
            return qd_fail(err, QD_INVALID, "min", "%s is above max, which is %.9g; swap them",
                           describe(range->min, at, (*min)[at]).text, (*max)[at]);
        if ((*min)[at] < 0 && qd_scheme_refuses_negatives(scheme))
            return refuse_negative("min", range->min, at, (*min)[at], err);
    }
    return QD_OK;
}

qd_status qd_range_resolve(const qd_context *context, const qd_quant_format *format, const qd_range *range,
                           const qd_shape *shape, qd_scaling *out, qd_error *err)
{
    const qd_scheme *scheme = &format->scheme;
    QD_TRY(check_sources(range, err));
    if (qd_dtype_has_global_scale(scheme->dtype) && !range->scale)
        return qd_fail(err, QD_INVALID, "scale",
                       "is missing, and a range gives nvfp4 only its global scale; send scale and global_scale");
    if (!range->scale) {
        const float *min = NULL, *max = NULL;
        QD_TRY(read_bounds(context, scheme, range, shape, &min, &max, err));
        return qd_scaling_for_format(context->arena, format, qd_shape_count(shape), min, max, out, err);
    }
    const float *scale = NULL, *zero_point = NULL;
    QD_TRY(qd_check_has_global_scale(format, err));
    QD_TRY(qd_range_read_scale(context, scheme, range, shape, &scale, &zero_point, err));
    QD_TRY(qd_scaling_from_scale(context->arena, format, qd_shape_count(shape), scale, zero_point, out, err));
    out->borrows_scale = true;
    return QD_OK;
}

qd_status qd_check_has_global_scale(const qd_quant_format *format, qd_error *err)
{
    if (!qd_format_lacks_global_scale(format))
        return QD_OK;
    return qd_fail(err, QD_INVALID, "global_scale",
                   "is missing; nvfp4's block scales mean nothing without it, so send both");
}

/* Sets the format's global scale from a range for the whole tensor. `field` names one of the range's tensors. */
static qd_status read_global_range(const qd_context *context, const qd_range *range, const char *field,
                                   qd_quant_format *format, qd_error *err)
{
    QD_TRY(check_sources(range, err));
    if (format->blocks.global_scale != 0)
        return qd_fail(err, QD_INVALID, "global_scale",
                       "cannot go with amax, min and max, or a session, from which it would be derived; give only one");
    if (qd_tensor_count(range->amax ? range->amax : range->min) != 1 ||
        (range->max && qd_tensor_count(range->max) != 1))
        return qd_fail(err, QD_INVALID, field,
                       "gives nvfp4 its global scale, so send one number; the block scales come from the data");
    const float *min = &(float){0}, *max = min;
    QD_TRY(read_bounds(context, &format->scheme, range, &(qd_shape){0}, &min, &max, err));
    format->blocks.global_scale = qd_global_scale_for(format, fmaxf(-*min, *max));
    return QD_OK;
}

/* Under the conventions of block_scales.h, derives the groups' scales from the input. A global scale comes from the
 * format, or else from the range, or else from the input too. */
static qd_status resolve_magnitudes(const qd_context *context, qd_quant_format format, const qd_range *range,
                                    const qd_tensor *input, const qd_layout *layout, qd_scaling *out, qd_error *err)
{
    const char *field = NULL;
    if (qd_range_first(range, &field))
        QD_TRY(read_global_range(context, range, field, &format, err));
    float *amax = NULL;
    QD_TRY(qd_magnitudes_of(context, layout, input, "input", &amax, err));
    if (qd_format_lacks_global_scale(&format)) {
        const qd_patch all = qd_single_run(layout->groups);
        float least = 0, greatest = 0;
        context->kernels->range(&all, amax, &least, &greatest);
        format.blocks.global_scale = qd_global_scale_for(&format, greatest);
    }
    return qd_scaling_from_magnitudes(context->arena, &format, layout->groups, amax, out, err);
}

static qd_status check_not_negative(const qd_context *context, const qd_tensor *input, qd_error *err)
{
    float room[QD_TILE];
    const size_t count = qd_tensor_count(input);
    for (size_t start = 0; start < count; start += QD_TILE) {
        const qd_patch tile = qd_single_run(qd_min_size(QD_TILE, count - start));
        const float *x = qd_floats_at(context->kernels, input->element, input->data, start, tile.length, room);
        float min = 0, max = 0;
        if (!context->kernels->range(&tile, x, &min, &max))
            return qd_tensor_check_finite(context, input, "input", err);
        for (size_t at = 0; min < 0 && at < tile.length; at++) {
            if (x[at] < 0)
                return refuse_negative("input", input, start + at, x[at], err);
        }
    }
    return QD_OK;
}

qd_status qd_range_resolve_for(const qd_context *context, const qd_quant_format *format, const qd_range *range,
                               const qd_tensor *input, qd_layout *layout, qd_scaling *out, qd_error *err)
{
    const qd_scheme *scheme = &format->scheme;
    QD_TRY(qd_shape_check(&input->shape, "input", err));
    QD_TRY(qd_format_layout(format, &input->shape, layout, err));
    const bool is_unsigned = qd_scheme_refuses_negatives(scheme);
    const char *field = NULL;
    if (qd_range_first(range, &field) && (range->scale || !qd_dtype_has_global_scale(scheme->dtype))) {
        QD_TRY(qd_range_resolve(context, format, range, &layout->group_shape, out, err));
        return is_unsigned ? check_not_negative(context, input, err) : QD_OK;
    }
    if (qd_is_block_convention(scheme->convention))
        return resolve_magnitudes(context, *format, range, input, layout, out, err);
    qd_extremes extremes;
    QD_TRY(qd_extremes_of(context, layout, input, "input", &extremes, err));
    for (size_t group = 0; is_unsigned && group < layout->groups; group++) {
        if (extremes.min[group] < 0)
            return check_not_negative(context, input, err);
    }
    return qd_scaling_for_format(context->arena, format, layout->groups, extremes.min, extremes.max, out, err);
}
