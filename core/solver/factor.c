#include "core/solver/factor.h"

#include <cblas.h>
#include <math.h>
#include <stdlib.h>

#include "core/split.h"

/* LAPACK's Cholesky factoring, which OpenBLAS exports and declares in no header that Debian installs. */
void spotrf_(const char *half, const blasint *size, float *matrix, const blasint *stride, blasint *failed_at);

/* A pivot below this share of its diagonal element is mostly float32's rounding error. */
static const float least_pivot = 1e-5F;

size_t qd_factor_bytes(size_t inputs)
{
    return qd_triangle_bytes(inputs) + inputs * (sizeof(uint32_t) + 2 * sizeof(float));
}

double qd_factor_operations(size_t inputs)
{
    return pow((double)inputs, 3) / 3;
}

qd_status qd_check_damping(double damping, qd_error *err)
{
    if (damping >= 0 && damping <= 1000)
        return QD_OK;
    return qd_fail(err, QD_INVALID, "damping", "%g is out of range; give one from 0 to 1000, such as 0.1", damping);
}

typedef struct ranked_input {
    float squares;
    uint32_t input;
} ranked_input;

/* Sorts by rising sum of squares. In a tie the input with the lower index gets the higher position, so that the solver,
 * which goes from the last position to the first, rounds it first. */
static int compare_inputs(const void *left, const void *right)
{
    const ranked_input *a = left, *b = right;
    if (a->squares != b->squares)
        return a->squares < b->squares ? -1 : 1;
    return (a->input < b->input) - (a->input > b->input);
}

typedef struct factoring {
    const qd_workers *workers;
    const qd_moments_source *source;
    const qd_monitor *monitor;
    qd_factor *factor;
    uint32_t *positions; /* Indexed by input. */
    float **rows;        /* By position: where its row of the triangle begins. */
    float *diagonal;     /* The damped diagonal, indexed by position. */
    double floor;        /* Added to the whole diagonal, so that an input that was always 0 has a pivot too. */
    size_t step;         /* The strip whose square on the diagonal, and the columns below it, are being factored. */
    bool has_failed;
} factoring;

static qd_status order_inputs(qd_arena *scratch, factoring *work, qd_error *err)
{
    const size_t size = work->source->inputs;
    ranked_input *ranked = QD_TRY_NEW(qd_arena_alloc(scratch, size, sizeof *ranked, err));
    for (size_t input = 0; input < size; input++)
        ranked[input] = (ranked_input){work->source->diagonal[input], (uint32_t)input};
    qsort(ranked, size, sizeof *ranked, compare_inputs);
    size_t dead = 0;
    for (size_t position = 0; position < size; position++) {
        work->factor->inputs[position] = ranked[position].input;
        work->positions[ranked[position].input] = (uint32_t)position;
        dead += ranked[position].squares == 0;
    }
    const bool has_data = dead < size;
    work->factor->unit = has_data ? ldexp(1, ilogbf(ranked[size - 1].squares)) : 1;
    const double median = has_data ? ranked[(dead + size) / 2].squares / work->factor->unit : 1;
    work->factor->dead = dead;
    work->factor->median = (float)median;
    work->floor = fmax(1e-6 * median, 1e-20);
    return QD_OK;
}

/* Fills the triangle with the damped moments, in the order of positions. */
static qd_status load(const factoring *work, qd_error *err)
{
    const qd_factor *factor = work->factor;
    const double shrink = 1 / factor->unit;
    for (size_t row = 0; row < factor->lower.size; row++) {
        const float *sums = NULL;
        QD_TRY(work->source->read_row(work->source->state, row, &sums, err));
        const size_t own = work->positions[row];
        for (size_t column = 0; column < row; column++) {
            const size_t other = work->positions[column];
            work->rows[qd_max_size(own, other)][qd_min_size(own, other)] = (float)(sums[column] * shrink);
        }
        factor->added[own] = (float)(factor->damping * sums[row] * shrink + work->floor);
        work->rows[own][own] = work->diagonal[own] = (float)(sums[row] * shrink) + factor->added[own];
        if (row % QD_STRIP_ROWS == 0)
            QD_TRY(qd_check_not_stopped(work->monitor, err));
    }
    return QD_OK;
}

static bool factor_square(const factoring *work, qd_strip strip)
{
    float *square = strip.data + strip.first;
    const blasint size = strip.rows, stride = strip.stride;
    blasint failed_at = 0;
    spotrf_("U", &size, square, &stride, &failed_at); /* A row-major lower triangle is a column-major upper one. */
    bool is_sound = failed_at == 0;
    for (size_t row = 0; row < (size_t)strip.rows; row++) {
        const float root = square[row * (size_t)strip.stride + row];
        is_sound &= root * root >= least_pivot * work->diagonal[strip.first + row];
    }
    return is_sound;
}

/* Updates the square that lies `index` strips below the diagonal in the step's columns, by subtracting the products of
 * the columns to its left, which are already factored. The square on the diagonal is then factored as well. */
static void update_square(void *argument, size_t index)
{
    factoring *work = argument;
    const qd_strip top = qd_triangle_strip(&work->factor->lower, work->step);
    const qd_strip own = qd_triangle_strip(&work->factor->lower, work->step + index);
    const int depth = (int)top.first;
    if (!qd_advance(work->monitor, (index > 0 ? 2.0 : 1.0) * own.rows * top.rows * (depth + top.rows / 2.0)))
        return;
    if (index > 0) {
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, own.rows, top.rows, depth, -1, own.data, own.stride,
                    top.data, top.stride, 1, own.data + top.first, own.stride);
        return;
    }
    cblas_ssyrk(CblasRowMajor, CblasLower, CblasNoTrans, top.rows, depth, -1, top.data, top.stride, 1,
                top.data + top.first, top.stride);
    work->has_failed = !factor_square(work, top);
}

static void divide_square(void *argument, size_t index)
{
    const factoring *work = argument;
    const qd_strip top = qd_triangle_strip(&work->factor->lower, work->step);
    const qd_strip own = qd_triangle_strip(&work->factor->lower, work->step + 1 + index);
    cblas_strsm(CblasRowMajor, CblasRight, CblasLower, CblasTrans, CblasNonUnit, own.rows, top.rows, 1,
                top.data + top.first, top.stride, own.data + top.first, own.stride);
}

/* Cholesky's factoring in place, one column of squares at a time. Sets `has_failed` if a pivot is too small. */
static qd_status decompose(factoring *work, qd_error *err)
{
    const size_t strips = qd_strip_count(work->source->inputs);
    work->has_failed = false;
    for (work->step = 0; work->step < strips && !work->has_failed; work->step++) {
        qd_run_parts(work->workers, strips - work->step, update_square, work);
        QD_TRY(qd_check_not_stopped(work->monitor, err));
        if (!work->has_failed)
            qd_run_parts(work->workers, strips - work->step - 1, divide_square, work);
    }
    return QD_OK;
}

/* Turns Cholesky's triangle into L and D. */
static void normalize(const qd_factor *factor, float *reciprocals)
{
    for (size_t position = 0; position < factor->lower.size; position++) {
        float *row = qd_triangle_row(&factor->lower, position);
        factor->importance[position] = row[position] * row[position];
        reciprocals[position] = 1 / row[position];
        for (size_t column = 0; column <= position; column++)
            row[column] *= reciprocals[column];
    }
}

qd_status qd_factor_moments(const qd_context *context, const qd_moments_source *source, double damping,
                            const qd_monitor *monitor, qd_factor *out, qd_error *err)
{
    QD_TRY(qd_check_damping(damping, err));
    const size_t size = source->inputs;
    *out = (qd_factor){.damping = damping};
    factoring work = {.workers = context->workers, .source = source, .monitor = monitor, .factor = out};
    qd_arena *scratch QD_SCOPED = QD_TRY_NEW(qd_arena_sibling(context->arena, err));
    work.positions = QD_TRY_NEW(qd_arena_alloc(scratch, size, sizeof *work.positions, err));
    work.diagonal = QD_TRY_NEW(qd_arena_alloc(scratch, size, sizeof *work.diagonal, err));
    out->inputs = QD_TRY_NEW(qd_arena_alloc(context->arena, size, sizeof *out->inputs, err));
    out->importance = QD_TRY_NEW(qd_arena_alloc(context->arena, size, sizeof *out->importance, err));
    out->added = QD_TRY_NEW(qd_arena_alloc(context->arena, size, sizeof *out->added, err));
    QD_TRY(qd_triangle_new(context->arena, size, &out->lower, err));
    work.rows = (float **)QD_TRY_NEW(qd_arena_alloc(scratch, size, sizeof *work.rows, err));
    for (size_t position = 0; position < size; position++)
        work.rows[position] = qd_triangle_row(&out->lower, position);
    QD_TRY(order_inputs(scratch, &work, err));

    /* Once the damping is past the number of inputs, the diagonal outweighs the rest of any moments that real inputs
     * give, and they factor. */
    while (out->damping < 100.0 * QD_MAX_INPUTS) {
        QD_TRY(load(&work, err));
        QD_TRY(decompose(&work, err));
        if (!work.has_failed) {
            normalize(out, work.diagonal);
            return QD_OK;
        }
        out->damping = fmax(10 * out->damping, 1e-4);
    }
    return qd_fail(err, QD_UNUSABLE, "moments", "no damping lets them factor; reset the calibrator, and send X^T X");
}
