#include "core/convert.h"

#include <math.h>

#include "core/kernels/kernels.h"

const float *qd_floats_at(const qd_kernels *kernels, qd_element element, const void *data, size_t first, size_t n,
                          float *room)
{
    if (element == QD_F32)
        return (const float *)data + first;
    kernels->widen(element, n, (const uint8_t *)data + first * qd_element_size(element), room);
    return room;
}

qd_status qd_tensor_to_floats(const qd_context *context, const qd_tensor *tensor, qd_tensor *out, qd_error *err)
{
    const qd_tensor source = *tensor; /* `out` may be `tensor`. */
    if (source.element == QD_F32) {
        *out = source;
        return QD_OK;
    }
    float *floats = qd_tensor_new(context->arena, QD_F32, &source.shape, out, err);
    if (!floats)
        return qd_failure(err);
    context->kernels->widen(source.element, qd_tensor_count(&source), source.data, floats);
    return QD_OK;
}

static qd_status refuse_element(const qd_shape *shape, qd_piece piece, size_t at, float value, const char *field,
                                qd_error *err)
{
    const qd_label index = qd_index_text(shape, piece.first + at);
    const char *subject = shape->rank > 0 ? "the element at " : "the value";
    const char *where = shape->rank > 0 ? index.text : "";
    if (piece.element == QD_F64 && isfinite(((const double *)piece.data)[at]))
        return qd_fail(err, QD_NOT_FINITE, field, "%s%s is %g, which is infinite as a float32; scale it down", subject,
                       where, ((const double *)piece.data)[at]);
    const char *infinity = value > 0 ? "Infinity" : "-Infinity";
    return qd_fail(err, QD_NOT_FINITE, field, "%s%s is %s; send finite numbers only", subject, where,
                   isnan(value) ? "NaN" : infinity);
}

qd_status qd_piece_check_finite(const qd_kernels *kernels, const qd_shape *shape, qd_piece piece, const char *field,
                                qd_error *err)
{
    if (!qd_element_is_float(piece.element))
        return QD_OK;
    float room[QD_TILE];
    for (size_t at = 0; at < piece.count; at += QD_TILE) {
        const size_t n = qd_min_size(QD_TILE, piece.count - at);
        const float *x = qd_floats_at(kernels, piece.element, piece.data, at, n, room);
        if (kernels->all_finite(n, x))
            continue;
        size_t i = 0;
        while (isfinite(x[i]))
            i++;
        return refuse_element(shape, piece, at + i, x[i], field, err);
    }
    return QD_OK;
}

qd_status qd_tensor_check_finite(const qd_context *context, const qd_tensor *tensor, const char *field, qd_error *err)
{
    return qd_piece_check_finite(context->kernels, &tensor->shape, qd_whole_piece(tensor), field, err);
}
