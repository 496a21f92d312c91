#include "core/dialects/support.h"

#include <math.h>
#include <string.h>

#include "core/convert.h"
#include "core/kernels/kernels.h"

enum { BUFFER_LENGTH = 512 }; /* How many elements are converted at a time, in a buffer on the stack. */

qd_status qd_terms_new(qd_arena *arena, size_t groups, qd_terms *out, qd_error *err)
{
    float **arrays[] = {&out->input_low, &out->input_high, &out->origin, &out->factor, &out->before,
                        &out->after,     &out->zero,       &out->step,   &out->base};
    float *room = qd_arena_alloc(arena, groups, QD_COUNT(arrays) * sizeof(float), err);
    if (!room)
        return qd_failure(err);
    for (size_t i = 0; i < QD_COUNT(arrays); i++)
        *arrays[i] = room + i * groups;
    return QD_OK;
}

qd_status qd_single_float(qd_arena *arena, const qd_shape *shape, float value, qd_tensor *out, qd_error *err)
{
    float *data = qd_tensor_new(arena, QD_F32, shape, out, err);
    if (!data)
        return qd_failure(err);
    *data = value;
    return QD_OK;
}

qd_status qd_read_single(const qd_context *context, const qd_tensor *tensor, const char *field, float *out,
                         qd_error *err)
{
    if (qd_tensor_count(tensor) != 1)
        return qd_fail(err, QD_INVALID, field, "has the shape %s; send one number", qd_shape_text(&tensor->shape).text);
    *out = *(const float *)tensor->data;
    return qd_tensor_check_finite(context, tensor, field, err);
}

qd_status qd_fake_quantized(const qd_plan_job *job, const qd_tensor *input, qd_tensor *output, qd_error *err)
{
    float *y = qd_tensor_new(job->context->arena, QD_F32, &input->shape, output, err);
    return y ? qd_plan_fake_quantize(job, input, y, NULL, err) : qd_failure(err);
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
                                const char *field, qd_tensor *out, qd_error *err)
{
    *out = *tensor;
    if (tensor->element == element)
        return QD_OK;
    uint8_t *data = qd_tensor_new(context->arena, element, &tensor->shape, out, err);
    if (!data)
        return qd_failure(err);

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
                               "%.15g at %s is no code of this type; send integers from %.0f to %.0f, or another T",
                               values[i], qd_index_text(&tensor->shape, at + i).text, low, high);
        }
        store_integers(size, count, integers, data + at * size);
    }
    return QD_OK;
}
