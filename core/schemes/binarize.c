/* Quantizes to the `binary` dtype: one bit for each element, which says whether it is above a threshold. */
#include "quantd/quantize.h"

#include "core/convert.h"
#include "core/kernels/kernels.h"
#include "core/split.h"

typedef struct bit_job {
    const qd_kernels *kernels;
    const qd_tensor *input;
    size_t row_length; /* If rows fill whole bytes and share a threshold, the whole tensor counts as one row. */
    /* NULL for 0. Otherwise one for each column if `is_per_column`, or else a tile of copies of the only one. */
    const float *thresholds;
    bool is_per_column;
    uint8_t *bits;
} bit_job;

/* The index of the first of the eight elements whose bits share a byte with element `at`. */
static size_t start_of_byte(const bit_job *job, size_t at)
{
    return at - at % job->row_length % 8;
}

static bool binarize_part(void *argument, size_t part, size_t first, size_t count)
{
    (void)part;
    const bit_job *job = argument;
    const size_t length = job->row_length, end = start_of_byte(job, first + count);
    size_t at = start_of_byte(job, first), column = at % length;
    uint8_t *bits = job->bits + at / length * qd_divide_up(length, 8) + column / 8;
    float room[QD_TILE];
    while (at < end) {
        const size_t n = qd_min_size(QD_TILE, qd_min_size(length - column, end - at));
        const float *x = qd_floats_at(job->kernels, job->input->element, job->input->data, at, n, room);
        if (!job->kernels->binarize(n, x, job->is_per_column ? job->thresholds + column : job->thresholds, bits))
            return false;
        bits += qd_divide_up(n, 8);
        at += n;
        column = column + n == length ? 0 : column + n;
    }
    return true;
}

static qd_status read_threshold(const qd_context *context, const qd_tensor *given, size_t width, bit_job *job,
                                qd_error *err)
{
    QD_TRY(qd_shape_check(&given->shape, "threshold", err));
    job->is_per_column = qd_tensor_count(given) != 1;
    if (job->is_per_column && (given->shape.rank != 1 || given->shape.dims[0] != width))
        return qd_fail(err, QD_INVALID, "threshold",
                       "has shape %s; send one number, or a vector of %zu, one for each index of the input's last axis",
                       qd_shape_text(&given->shape).text, width);
    qd_tensor floats;
    QD_TRY(qd_tensor_check_finite(context, given, "threshold", err));
    QD_TRY(qd_tensor_to_floats(context, given, &floats, err));
    job->thresholds = floats.data;
    if (job->is_per_column)
        return QD_OK;
    float *copies = QD_TRY_NEW(qd_arena_alloc(context->arena, QD_TILE, sizeof *copies, err));
    for (size_t i = 0; i < QD_TILE; i++)
        copies[i] = job->thresholds[0];
    job->thresholds = copies;
    return QD_OK;
}

qd_status qd_binarize(const qd_context *context, const qd_tensor *input, const qd_tensor *threshold, qd_tensor *bits,
                      qd_error *err)
{
    QD_TRY(qd_shape_check(&input->shape, "input", err));
    if (input->shape.rank == 0)
        return qd_fail(err, QD_INVALID, "input", "is a scalar, and binary packs along the last axis; send a vector");
    qd_shape shape = input->shape;
    const size_t count = qd_tensor_count(input), width = shape.dims[shape.rank - 1];
    shape.dims[shape.rank - 1] = qd_divide_up(width, 8);

    bit_job job = {.kernels = context->kernels, .input = input};
    if (threshold)
        QD_TRY(read_threshold(context, threshold, width, &job, err));
    job.row_length = width % 8 == 0 && !job.is_per_column ? count : width;
    qd_tensor result; /* `bits` is written last, since it may be `input`. */
    job.bits = QD_TRY_NEW(qd_tensor_new(context->arena, QD_U8, &shape, &result, err));
    if (qd_run_split(context->workers, qd_split_into(count, QD_MOST_PARTS), binarize_part, &job) < count)
        QD_TRY(qd_tensor_check_finite(context, input, "input", err));
    *bits = result;
    return QD_OK;
}
