#include "core/schemes/quant_format.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

const char *const qd_scaling_mode_names[] = {[QD_SCALING_FLOOR] = "floor", [QD_SCALING_RCEIL] = "rceil", NULL};

static qd_status check_tile(const qd_scheme *scheme, const qd_shape *tile, qd_error *err)
{
    if (tile->rank > QD_MAX_RANK)
        return qd_fail(err, QD_INVALID, "block_size", "lists %zu sizes; a tensor has at most %d dimensions", tile->rank,
                       QD_MAX_RANK);
    if (qd_dtype_is_block_scaled(scheme->dtype) || scheme->dtype.kind == QD_DTYPE_BINARY)
        return qd_fail(err, QD_INVALID, "block_size", "%s has no tiles; leave this out, or choose float8_e4m3fn",
                       qd_dtype_name(scheme->dtype));
    if (scheme->axis_count > 0 || scheme->block_size > 0)
        return qd_fail(err, QD_INVALID, scheme->axis_count > 0 ? "axis" : "block_size",
                       "cannot go with a tile, which always covers the last dimensions; leave it out");
    for (size_t i = 0; i < tile->rank; i++)
        if (tile->dims[i] == 0)
            return qd_fail(err, QD_INVALID, "block_size", "is %s; each size must be at least 1",
                           qd_shape_text(tile).text);
    return QD_OK;
}

qd_status qd_format_check(const qd_quant_format *format, qd_error *err)
{
    const qd_scheme *scheme = &format->scheme;
    const qd_blocks *blocks = &format->blocks;
    QD_TRY(qd_scheme_check(scheme, err));
    if (qd_format_has_tiles(format))
        QD_TRY(check_tile(scheme, &blocks->tile, err));
    if (blocks->scaling_mode != QD_SCALING_FLOOR &&
        (blocks->scaling_mode != QD_SCALING_RCEIL || scheme->convention != QD_TORCHAO ||
         !qd_dtype_is_mx(scheme->dtype)))
        return qd_fail(
            err, QD_INVALID, "scaling_mode",
            "is floor or rceil, for mxfp4 and mxfp8 under convention=torchao; choose those, or leave it out");
    if (blocks->global_scale != 0 && !qd_dtype_has_global_scale(scheme->dtype))
        return qd_fail(err, QD_INVALID, "global_scale", "%s has none; leave it out, or choose dtype=nvfp4",
                       qd_dtype_name(scheme->dtype));
    if (!isfinite(blocks->global_scale) || blocks->global_scale < 0)
        return qd_fail(err, QD_INVALID, "global_scale", "is %.9g; send a positive float32", blocks->global_scale);
    return QD_OK;
}

qd_status qd_format_check_scaled(const qd_quant_format *format, qd_error *err)
{
    QD_TRY(qd_scheme_check_scaled(&format->scheme, err));
    return qd_format_check(format, err);
}

qd_status qd_format_layout(const qd_quant_format *format, const qd_shape *shape, qd_layout *out, qd_error *err)
{
    if (qd_format_has_tiles(format))
        return qd_layout_of_tiles(shape, &format->blocks.tile, out, err);
    return qd_scheme_layout(&format->scheme, shape, out, err);
}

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
    if (!qd_shape_equal(&a->blocks.tile, &b->blocks.tile))
        return qd_differs_in("block_size", value, "%s", qd_shape_text(&a->blocks.tile).text);
    if (a->blocks.scaling_mode != b->blocks.scaling_mode)
        return qd_differs_in("scaling_mode", value, "%s", qd_scaling_mode_names[a->blocks.scaling_mode]);
    if (a->blocks.global_scale != b->blocks.global_scale)
        return qd_differs_in("global_scale", value, "%.9g", a->blocks.global_scale);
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
                                     [QD_FORMAT_SCALING_MODE] = format->blocks.scaling_mode,
                                     [QD_FORMAT_GLOBAL_SCALE] = qd_float_bits(format->blocks.global_scale),
                                     [QD_FORMAT_TILE_RANK] = format->blocks.tile.rank,
                                 }};
    for (size_t i = 0; i < scheme->axis_count; i++)
        encoded.axes[i] = scheme->axes[i];
    for (size_t i = 0; i < format->blocks.tile.rank; i++)
        encoded.tile[i] = format->blocks.tile.dims[i];
    return encoded;
}

qd_status qd_format_decode(const qd_encoded_format *encoded, qd_quant_format *out)
{
    const uint64_t *fields = encoded->fields;
    if (fields[QD_FORMAT_DTYPE_KIND] >= qd_dtype_kind_count || fields[QD_FORMAT_CONVENTION] >= qd_convention_count ||
        fields[QD_FORMAT_SCALE_ELEMENT] > QD_BF16 || fields[QD_FORMAT_SCALING_MODE] > QD_SCALING_RCEIL)
        return QD_CONFLICT;
    if (fields[QD_FORMAT_BITS] > QD_MAX_BITS || fields[QD_FORMAT_AXIS_COUNT] > QD_MAX_RANK ||
        fields[QD_FORMAT_TILE_RANK] > QD_MAX_RANK)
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
        .blocks = {.tile.rank = fields[QD_FORMAT_TILE_RANK],
                   .scaling_mode = (qd_scaling_mode)fields[QD_FORMAT_SCALING_MODE],
                   .global_scale = qd_float_from_bits((uint32_t)fields[QD_FORMAT_GLOBAL_SCALE])},
    };
    for (size_t i = 0; i < out->blocks.tile.rank; i++)
        out->blocks.tile.dims[i] = encoded->tile[i];
    for (size_t i = 0; i < out->scheme.axis_count; i++)
        out->scheme.axes[i] = (int)encoded->axes[i];
    return QD_OK;
}
