#include "core/schemes/quant_format.h"

#include <stdarg.h>
#include <stdio.h>

static int axis_at_rank(int axis, size_t rank)
{
    return axis < 0 && rank != QD_UNKNOWN_RANK && axis >= -(int)rank ? axis + (int)rank : axis;
}

static bool keeps_all_axes_of(const qd_scheme *a, const qd_scheme *b, size_t rank)
{
    for (size_t i = 0; i < b->axis_count; i++) {
        bool found = false;
        for (size_t j = 0; j < a->axis_count; j++)
            found |= axis_at_rank(a->axes[j], rank) == axis_at_rank(b->axes[i], rank);
        if (!found)
            return false;
    }
    return true;
}

bool qd_same_axes(const qd_scheme *a, const qd_scheme *b, size_t rank)
{
    return a->axis_count == b->axis_count && keeps_all_axes_of(a, b, rank) && keeps_all_axes_of(b, a, rank);
}

qd_label qd_axes_text(const qd_scheme *scheme)
{
    qd_label label = {"none"};
    size_t length = 0;
    for (size_t i = 0; i < scheme->axis_count; i++)
        length += (size_t)snprintf(label.text + length, sizeof label.text - length, "%s%d%s", i == 0 ? "[" : ", ",
                                   scheme->axes[i], i + 1 == scheme->axis_count ? "]" : "");
    return label;
}

const char *qd_differs_in(const char *parameter, qd_label *value, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (value)
        vsnprintf(value->text, sizeof value->text, format, arguments);
    va_end(arguments);
    return parameter;
}

const char *qd_format_difference(const qd_quant_format *a, const qd_quant_format *b, size_t rank, qd_label *value)
{
    const qd_scheme *ours = &a->scheme, *theirs = &b->scheme;
    if (ours->convention != theirs->convention)
        return qd_differs_in("convention", value, "%s", qd_convention_names[ours->convention]);
    if (ours->is_unsigned != theirs->is_unsigned)
        return qd_differs_in("unsigned", value, ours->is_unsigned ? "true" : "false");
    if (ours->dtype.kind != theirs->dtype.kind || ours->dtype.bits != theirs->dtype.bits)
        return qd_differs_in("dtype", value, "%s", qd_dtype_name(ours->dtype));
    /* An unsigned scheme never reads `symmetric`, and only an int dtype reads `narrow_range`. */
    if (ours->symmetric != theirs->symmetric && !ours->is_unsigned)
        return qd_differs_in("symmetric", value, ours->symmetric ? "true" : "false");
    if (ours->narrow_range != theirs->narrow_range && ours->dtype.kind == QD_DTYPE_INT)
        return qd_differs_in("narrow_range", value, ours->narrow_range ? "true" : "false");
    if (!qd_same_axes(ours, theirs, rank))
        return qd_differs_in("axis", value, "%s", qd_axes_text(ours).text);
    if (ours->block_size != theirs->block_size)
        return qd_differs_in("block_size", value, "%zu", ours->block_size);
    if (a->scale_element != b->scale_element)
        return qd_differs_in("scale_dtype", value, "%s", qd_element_name(a->scale_element));
    return NULL;
}

qd_encoded_format qd_format_encode(const qd_quant_format *format)
{
    const qd_scheme *scheme = &format->scheme;
    qd_encoded_format encoded = {.fields = {
                                     [QD_FORMAT_DTYPE_KIND] = scheme->dtype.kind,
                                     [QD_FORMAT_BITS] = (uint64_t)scheme->dtype.bits,
                                     [QD_FORMAT_CONVENTION] = scheme->convention,
                                     [QD_FORMAT_SYMMETRIC] = scheme->symmetric,
                                     [QD_FORMAT_UNSIGNED] = scheme->is_unsigned,
                                     [QD_FORMAT_NARROW_RANGE] = scheme->narrow_range,
                                     [QD_FORMAT_AXIS_COUNT] = scheme->axis_count,
                                     [QD_FORMAT_BLOCK_SIZE] = scheme->block_size,
                                     [QD_FORMAT_SCALE_ELEMENT] = format->scale_element,
                                 }};
    for (size_t i = 0; i < scheme->axis_count; i++)
        encoded.axes[i] = scheme->axes[i];
    return encoded;
}

qd_status qd_format_decode(const qd_encoded_format *encoded, qd_quant_format *out)
{
    const uint64_t *fields = encoded->fields;
    if (fields[QD_FORMAT_DTYPE_KIND] >= qd_dtype_kind_count || fields[QD_FORMAT_CONVENTION] >= qd_convention_count ||
        fields[QD_FORMAT_SCALE_ELEMENT] > QD_BF16)
        return QD_CONFLICT;
    if (fields[QD_FORMAT_BITS] > QD_MAX_BITS || fields[QD_FORMAT_AXIS_COUNT] > QD_MAX_RANK)
        return QD_INTERNAL;
    *out = (qd_quant_format){
        .scheme = {.dtype = {(qd_dtype_kind)fields[QD_FORMAT_DTYPE_KIND], (int)fields[QD_FORMAT_BITS]},
                   .convention = (qd_convention)fields[QD_FORMAT_CONVENTION],
                   .symmetric = fields[QD_FORMAT_SYMMETRIC],
                   .is_unsigned = fields[QD_FORMAT_UNSIGNED],
                   .narrow_range = fields[QD_FORMAT_NARROW_RANGE],
                   .axis_count = fields[QD_FORMAT_AXIS_COUNT],
                   .block_size = fields[QD_FORMAT_BLOCK_SIZE]},
        .scale_element = (qd_element)fields[QD_FORMAT_SCALE_ELEMENT],
    };
    for (size_t i = 0; i < out->scheme.axis_count; i++)
        out->scheme.axes[i] = (int)encoded->axes[i];
    return QD_OK;
}
