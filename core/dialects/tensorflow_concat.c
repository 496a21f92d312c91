/* TensorFlow's quantized_concat. Each input tensor, or "piece", is requantized to one common range, and then the pieces
 * are joined. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "core/convert.h"
#include "core/dialects/tensorflow_codes.h"

/* The state of one call. The output is treated as a matrix, with a row for each combination of indices before
 * `concat_dim`. Each piece supplies a consecutive part of every row. */
typedef struct joining {
    const qd_context *context;
    qd_tf_type type;
    qd_tf_interval range;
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
                              qd_tf_interval *out, qd_error *err)
{
    *out = (qd_tf_interval){0, -INFINITY};
    for (size_t i = 0; i < count; i++) {
        float min, max;
        QD_TRY(qd_read_single(context, &pieces[i].min, "input_mins", &min, err));
        QD_TRY(qd_read_single(context, &pieces[i].max, "input_maxes", &max, err));
        out->low = min < out->low ? min : out->low;
        out->high = max > out->high ? max : out->high;
    }
    if (type == QD_TF_QINT32) {
        const float reach = fmaxf(fabsf(out->low), fabsf(out->high));
        *out = (qd_tf_interval){-reach, reach};
    }
    return QD_OK;
}

/* Converts `codes` from `range` to the common range, by dequantizing and quantizing again in the mode MIN_FIRST.
 * Afterwards `codes` points into the scratch space. */
static qd_status requantize(const joining *join, qd_tf_interval range, qd_tensor *codes, qd_error *err)
{
    const qd_layout layout = qd_layout_whole(&codes->shape);
    const qd_plan back = qd_tf_from_min_first(join->type, range, &join->terms);
    QD_TRY(qd_tf_decode(&(qd_plan_job){join->context, &back, &layout, "values"}, codes->data, "input_maxes",
                        join->numbers, err));

    const qd_plan forth = qd_tf_to_min_first(join->type, join->range, &join->terms);
    const qd_tensor numbers = {QD_F32, codes->shape, join->numbers};
    codes->data = join->codes;
    return qd_plan_quantize(&(qd_plan_job){join->context, &forth, &layout, "values"}, &numbers, join->codes, NULL, err);
}

static qd_status add_piece(joining *join, const qd_tf_ranged *piece, qd_error *err)
{
    if (qd_tensor_count(&piece->values) == 0)
        return QD_OK;
    qd_tensor codes;
    QD_TRY(qd_tensor_to_integers(join->context, &piece->values, qd_tf_element(join->type), "values", QD_NO_TF_CODE,
                                 &codes, err));
    const qd_tf_interval range = {*(const float *)piece->min.data, *(const float *)piece->max.data};
    if (range.low != join->range.low || range.high != join->range.high)
        QD_TRY(requantize(join, range, &codes, err));

    const size_t size = qd_tensor_size(&codes) / join->rows;
    for (size_t row = 0; row < join->rows; row++)
        memcpy(join->next + row * join->row_size, (const uint8_t *)codes.data + row * size, size);
    join->next += size;
    return QD_OK;
}

static qd_status make_scratch(joining *join, const qd_tf_ranged *pieces, size_t count, qd_error *err)
{
    size_t largest = 0;
    for (size_t i = 0; i < count; i++)
        largest = qd_max_size(largest, qd_tensor_count(&pieces[i].values));
    qd_arena *arena = join->context->arena;
    join->numbers = qd_arena_alloc(arena, largest, sizeof(float), err);
    if (!join->numbers)
        return qd_failure(err);
    join->codes = qd_arena_alloc(arena, largest, qd_element_size(qd_tf_element(join->type)), err);
    return join->codes ? qd_terms_new(arena, 1, &join->terms, err) : qd_failure(err);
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
    QD_TRY(make_scratch(&join, pieces, count, err));

    join.next = qd_tensor_new(context->arena, qd_tf_element(type), &shape, &out->values, err);
    if (!join.next)
        return qd_failure(err);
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
