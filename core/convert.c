#include "core/convert.h"

#include <math.h>
#include <string.h>

#include "core/kernels/kernels.h"

enum { BUFFER_LENGTH = 512 }; /* How many elements are converted at a time, in a buffer on the stack. */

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
    float *floats = QD_TRY_NEW(qd_tensor_new(context->arena, QD_F32, &source.shape, out, err));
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
    /* A number that was too large when it was read from text, or narrowed, has left nothing but the infinity. */
    const bool may_have_overflowed = piece.element == QD_F32 && !isnan(value);
    const char *infinity = value > 0 ? "Infinity" : "-Infinity";
    return qd_fail(err, QD_NOT_FINITE, field, "%s%s is %s%s; send finite numbers only", subject, where,
                   isnan(value) ? "NaN" : infinity,
                   may_have_overflowed ? ", or was too large for a float32 (3.4e38)" : "");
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

#define CONVERT(from_type, source, to_type, out, n)                                                                    \
    for (size_t i = 0; i < (n); i++)                                                                                   \
    ((to_type *)(out))[i] = (to_type)((const from_type *)(source))[i]

void qd_widen_to_doubles(const qd_kernels *kernels, qd_element element, size_t n, const void *source, double *out)
{
    switch (element) {
    case QD_F64:
        CONVERT(double, source, double, out, n);
        break;
    case QD_I32:
        CONVERT(int32_t, source, double, out, n);
        break;
    case QD_U32:
        CONVERT(uint32_t, source, double, out, n);
        break;
    case QD_I64:
        CONVERT(int64_t, source, double, out, n);
        break;
    case QD_U64:
        CONVERT(uint64_t, source, double, out, n);
        break;
    default: /* Every other type fits float32 exactly, so it can be widened by the kernels. */
        for (size_t at = 0; at < n; at += BUFFER_LENGTH) {
            float floats[BUFFER_LENGTH];
            const size_t count = qd_min_size(BUFFER_LENGTH, n - at);
            kernels->widen(element, count, (const uint8_t *)source + at * qd_element_size(element), floats);
            CONVERT(float, floats, double, out + at, count);
        }
    }
}

static const struct {
    double low, high;
} integer_bounds[] = {
    [QD_I8] = {INT8_MIN, INT8_MAX}, [QD_U8] = {0, UINT8_MAX},          [QD_I16] = {INT16_MIN, INT16_MAX},
    [QD_U16] = {0, UINT16_MAX},     [QD_I32] = {INT32_MIN, INT32_MAX},
};

/* Stores the low `size` bytes of each integer, which is right for signed and unsigned types alike. */
static void store_integers(size_t size, size_t n, const int32_t *integers, void *out)
{
    if (size == 1) {
        CONVERT(int32_t, integers, uint8_t, out, n);
    } else if (size == 2) {
        CONVERT(int32_t, integers, uint16_t, out, n);
    } else {
        memcpy(out, integers, n * size);
    }
}

qd_status qd_tensor_to_integers(const qd_context *context, const qd_tensor *tensor, qd_element element,
                                const char *field, const char *complaint, qd_tensor *out, qd_error *err)
{
    *out = *tensor;
    if (tensor->element == element)
        return QD_OK;
    uint8_t *data = QD_TRY_NEW(qd_tensor_new(context->arena, element, &tensor->shape, out, err));

    const double low = integer_bounds[element].low, high = integer_bounds[element].high;
    const size_t total = qd_tensor_count(tensor), size = qd_element_size(element);
    for (size_t at = 0; at < total; at += BUFFER_LENGTH) {
        double values[BUFFER_LENGTH];
        int32_t integers[BUFFER_LENGTH];
        const size_t count = qd_min_size(BUFFER_LENGTH, total - at);
        const uint8_t *source = (const uint8_t *)tensor->data + at * qd_element_size(tensor->element);
        qd_widen_to_doubles(context->kernels, tensor->element, count, source, values);
        for (size_t i = 0; i < count; i++) {
            integers[i] = values[i] >= low && values[i] <= high ? (int32_t)values[i] : 0;
            if (integers[i] != values[i])
                return qd_fail(err, isfinite(values[i]) ? QD_UNUSABLE : QD_NOT_FINITE, field,
                               "%.15g at %s %s from %.0f to %.0f", values[i],
                               qd_index_text(&tensor->shape, at + i).text, complaint, low, high);
        }
        store_integers(size, count, integers, data + at * size);
    }
    return QD_OK;
}
