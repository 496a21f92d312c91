#include "core/tensor.h"

#include <stdio.h>
#include <string.h>

#include "core/small_floats.h"

/* numpy has no small floats, so an .npy file holds their bit patterns as bytes. */
#define SMALL_FLOAT_ROW(element, kind, name, short_name, safetensors, ...)                                             \
    [element] = {name, 1, true, "u1", safetensors},

const qd_element_traits qd_elements[] = {
    [QD_F32] = {"float32", 4, true, "f4", "F32"},
    [QD_F16] = {"float16", 2, true, "f2", "F16"},
    [QD_BF16] = {"bfloat16", 2, true, "V2", "BF16"}, /* ml_dtypes saves bfloat16 as two bytes of no type. */
    [QD_F64] = {"float64", 8, true, "f8", "F64"},
    [QD_I8] = {"int8", 1, false, "i1", "I8"},
    [QD_U8] = {"uint8", 1, false, "u1", "U8"},
    [QD_I16] = {"int16", 2, false, "i2", "I16"},
    [QD_U16] = {"uint16", 2, false, "u2", "U16"},
    [QD_I32] = {"int32", 4, false, "i4", "I32"},
    [QD_U32] = {"uint32", 4, false, "u4", "U32"},
    [QD_I64] = {"int64", 8, false, "i8", "I64"},
    [QD_U64] = {"uint64", 8, false, "u8", "U64"},
    [QD_BOOL] = {"bool", 1, false, "b1", "BOOL"},
    QD_SMALL_FLOATS(SMALL_FLOAT_ROW)};

const size_t qd_element_count = QD_COUNT(qd_elements);

size_t qd_element_size(qd_element element)
{
    return qd_elements[element].size;
}

size_t qd_shape_count(const qd_shape *shape)
{
    size_t count = 1;
    for (size_t i = 0; i < shape->rank; i++)
        count *= shape->dims[i];
    return count;
}

qd_status qd_shape_check(const qd_shape *shape, const char *field, qd_error *err)
{
    if (shape->rank > QD_MAX_RANK)
        return qd_fail(err, QD_TOO_LARGE, field, "has %zu dimensions; reshape it to at most %d", shape->rank,
                       QD_MAX_RANK);
    size_t product = 1;
    for (size_t i = 0; i < shape->rank; i++) {
        if (__builtin_mul_overflow(product, qd_max_size(shape->dims[i], 1), &product) || product > SIZE_MAX / 64)
            return qd_fail(err, QD_TOO_LARGE, field, "the shape %s is too large for any tensor; check the dimensions",
                           qd_shape_text(shape).text);
    }
    return QD_OK;
}

bool qd_shape_equal(const qd_shape *a, const qd_shape *b)
{
    return a->rank == b->rank && memcmp(a->dims, b->dims, a->rank * sizeof a->dims[0]) == 0;
}

qd_label qd_shape_text(const qd_shape *shape)
{
    qd_label label = {"["};
    size_t length = 1;
    for (size_t i = 0; i < shape->rank; i++)
        length +=
            (size_t)snprintf(label.text + length, sizeof label.text - length, i ? ", %zu" : "%zu", shape->dims[i]);
    label.text[length] = ']';
    return label;
}

qd_label qd_index_text(const qd_shape *shape, size_t flat_index)
{
    qd_shape index = {.rank = shape->rank};
    for (size_t i = shape->rank; i-- > 0;) {
        const size_t length = qd_max_size(shape->dims[i], 1);
        index.dims[i] = flat_index % length;
        flat_index /= length;
    }
    return qd_shape_text(&index);
}

size_t qd_tensor_count(const qd_tensor *tensor)
{
    return qd_shape_count(&tensor->shape);
}

size_t qd_tensor_size(const qd_tensor *tensor)
{
    return qd_tensor_count(tensor) * qd_element_size(tensor->element);
}

void *qd_tensor_new(qd_arena *arena, qd_element element, const qd_shape *shape, qd_tensor *out, qd_error *err)
{
    void *data = qd_arena_alloc(arena, qd_shape_count(shape), qd_element_size(element), err);
    *out = (qd_tensor){element, *shape, data};
    return data;
}
