#include "core/solver/gram.h"

#include <cblas.h>
#include <math.h>

#include "core/split.h"

enum { ROWS_AT_ONCE = 512 };

qd_status qd_batch_inputs(const qd_shape *shape, size_t *out, qd_error *err)
{
    *out = shape->rank > 0 ? shape->dims[shape->rank - 1] : 0;
    if (*out == 0)
        return qd_fail(err, QD_INVALID, "input",
                       "has shape %s; moments take a layer's inputs along the last dimension, as in [rows, inputs]",
                       qd_shape_text(shape).text);
    if (*out > QD_MAX_INPUTS)
        return qd_fail(err, QD_TOO_LARGE, "input",
                       "has %zu inputs along its last dimension, and moments take up to %d; check that the shape is "
                       "[rows, inputs]",
                       *out, QD_MAX_INPUTS);
    return QD_OK;
}

/* The waiting rows are padded for the same reason as those of a strip. OpenBLAS copies them again for each strip. */
static size_t stride_of(const qd_gram *gram)
{
    return gram->sums->size + QD_STRIP_PADDING;
}

qd_status qd_gram_begin(qd_gram *gram, const qd_context *context, const qd_triangle *sums, size_t elements,
                        qd_error *err)
{
    *gram = (qd_gram){.context = context, .sums = sums, .capacity = qd_min_size(elements, ROWS_AT_ONCE * sums->size)};
    gram->waiting =
        QD_TRY_NEW(qd_arena_alloc(context->arena, gram->capacity / sums->size * stride_of(gram), sizeof(float), err));
    return QD_OK;
}

bool qd_gram_take(qd_gram *gram, qd_piece *piece)
{
    const size_t size = gram->sums->size;
    while (piece->count > 0 && gram->count < gram->capacity) {
        const size_t row = gram->count / size, column = gram->count % size;
        const size_t taken = qd_min_size(piece->count, size - column);
        gram->context->kernels->widen(piece->element, taken, piece->data,
                                      gram->waiting + row * stride_of(gram) + column);
        gram->count += taken;
        *piece = qd_piece_slice(*piece, taken, piece->count - taken);
    }
    return gram->count == gram->capacity;
}

/* The widest strips go first, so that the threads end at about the same time. */
static void add_to_strip(void *argument, size_t index)
{
    const qd_gram *gram = argument;
    const size_t size = gram->sums->size;
    const qd_strip strip = qd_triangle_strip(gram->sums, qd_strip_count(size) - 1 - index);
    const int rows = (int)(gram->count / size), stride = (int)stride_of(gram);
    const float *own_columns = gram->waiting + strip.first;
    if (strip.first > 0)
        cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, strip.rows, (int)strip.first, rows, 1, own_columns, stride,
                    gram->waiting, stride, 1, strip.data, strip.stride);
    cblas_ssyrk(CblasRowMajor, CblasLower, CblasTrans, strip.rows, rows, 1, own_columns, stride, 1,
                strip.data + strip.first, strip.stride);
}

void qd_gram_flush(qd_gram *gram)
{
    const size_t size = gram->sums->size;
    if (gram->count > 0)
        qd_run_parts(qd_workers_for_product(gram->context, size, size, gram->count / size), qd_strip_count(size),
                     add_to_strip, gram);
    gram->count = 0;
}

qd_status qd_check_moments_row(const qd_kernels *kernels, size_t row, const float *sums, float *roots, qd_error *err)
{
    if (!kernels->all_finite(row + 1, sums))
        return qd_fail(err, QD_NOT_FINITE, "moments",
                       "a sum of products with input %zu is not finite in float32; scale the inputs down, which does "
                       "not change the codes that are chosen",
                       row);
    if (sums[row] < 0)
        return qd_fail(err, QD_INVALID, "moments", "[%zu, %zu] is %g, which no sum of squares is; send X^T X", row, row,
                       (double)sums[row]);
    /* By the Cauchy-Schwarz inequality, a sum of products is at most the product of two roots of sums of squares. The
     * margins allow for sums that were made in low precision, and for squares that underflowed. */
    roots[row] = 1.02F * sqrtf(sums[row]) + 1e-12F;
    int is_impossible = 0;
    for (size_t column = 0; column < row; column++)
        is_impossible |= fabsf(sums[column]) > roots[row] * roots[column];
    if (is_impossible)
        return qd_fail(err, QD_INVALID, "moments",
                       "row %zu has a sum that is larger than the diagonal allows; send the lower triangle of X^T X, "
                       "row by row",
                       row);
    return QD_OK;
}
