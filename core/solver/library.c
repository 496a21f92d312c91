/* The public functions of quantd/solver.h, which keep the moments in memory. */
#include "quantd/solver.h"

#include <float.h>

#include "core/schemes/block_scales.h"
#include "core/schemes/extremes.h"
#include "core/solver/gram.h"
#include "core/solver/solve.h"

/* No sum of products is larger than the largest sum of squares, so none overflows while those stay below this. */
static const double most_squares = FLT_MAX / 2;

struct qd_moments {
    qd_arena *arena; /* Holds the struct too. */
    qd_triangle sums;
};

struct qd_solver {
    qd_factor factor;
};

static float squares_of(const qd_moments *moments, size_t input)
{
    return qd_triangle_row(&moments->sums, input)[input];
}

qd_status qd_moments_new(size_t inputs, qd_moments **out, qd_error *err)
{
    const qd_shape row = qd_vector_shape(inputs);
    QD_TRY(qd_batch_inputs(&row, &inputs, err));
    qd_arena *arena = qd_arena_new(NULL, err);
    *out = arena ? qd_arena_alloc(arena, 1, sizeof **out, err) : NULL;
    if (*out && qd_triangle_new(arena, inputs, &(*out)->sums, err) == QD_OK) {
        (*out)->arena = arena;
        return QD_OK;
    }
    *out = NULL;
    qd_arena_free(arena);
    return qd_failure(err);
}

static qd_status check_inputs(size_t given, size_t expected, const char *field, qd_error *err)
{
    if (given == expected)
        return QD_OK;
    return qd_fail(err, QD_CONFLICT, field,
                   "has %zu inputs, and the moments have %zu; use the moments of its own layer", given, expected);
}

static qd_status refuse_overflow(size_t input, qd_error *err)
{
    return qd_fail(err, QD_NOT_FINITE, "moments",
                   "the squares of input %zu would overflow float32; scale the inputs down", input);
}

static qd_status check_batch(const qd_context *context, const qd_moments *moments, const qd_tensor *batch,
                             qd_error *err)
{
    size_t inputs = 0;
    QD_TRY(qd_shape_check(&batch->shape, "batch", err));
    QD_TRY(qd_batch_inputs(&batch->shape, &inputs, err));
    QD_TRY(check_inputs(inputs, moments->sums.size, "batch", err));
    QD_TRY(qd_tensor_check_finite(context, batch, "batch", err));
    double *squares = QD_TRY_NEW(qd_arena_zeroed(context->arena, inputs, sizeof *squares, err));
    float *room = QD_TRY_NEW(qd_arena_alloc(context->arena, inputs, sizeof *room, err));
    for (size_t first = 0, count = qd_tensor_count(batch); first < count; first += inputs) {
        const float *row = qd_floats_at(context->kernels, batch->element, batch->data, first, inputs, room);
        for (size_t input = 0; input < inputs; input++)
            squares[input] += (double)row[input] * row[input];
    }
    for (size_t input = 0; input < inputs; input++)
        if (squares[input] + squares_of(moments, input) > most_squares)
            return refuse_overflow(input, err);
    return QD_OK;
}

qd_status qd_moments_collect(const qd_context *context, qd_moments *moments, const qd_tensor *batch, qd_error *err)
{
    qd_arena *scratch QD_SCOPED = QD_TRY_NEW(qd_arena_sibling(context->arena, err));
    const qd_context own = {context->kernels, scratch, context->workers};
    QD_TRY(check_batch(&own, moments, batch, err));
    qd_piece rest = qd_whole_piece(batch);
    qd_gram gram;
    QD_TRY(qd_gram_begin(&gram, &own, &moments->sums, rest.count, err));
    while (rest.count > 0) {
        qd_gram_take(&gram, &rest);
        qd_gram_flush(&gram);
    }
    return QD_OK;
}

qd_status qd_moments_merge(qd_moments *moments, const qd_moments *other, qd_error *err)
{
    const size_t inputs = moments->sums.size;
    QD_TRY(check_inputs(other->sums.size, inputs, "other", err));
    for (size_t input = 0; input < inputs; input++)
        if ((double)squares_of(moments, input) + squares_of(other, input) > most_squares)
            return refuse_overflow(input, err);
    for (size_t at = 0, count = qd_triangle_bytes(inputs) / sizeof(float); at < count; at++)
        moments->sums.data[at] += other->sums.data[at];
    return QD_OK;
}

void qd_moments_free(qd_moments *moments)
{
    if (moments)
        qd_arena_free(moments->arena);
}

static qd_status read_row(void *triangle, size_t row, const float **sums, qd_error *err)
{
    (void)err;
    *sums = qd_triangle_row(triangle, row);
    return QD_OK;
}

qd_status qd_solver_new(const qd_context *context, const qd_moments *moments, double damping, const qd_solver **out,
                        qd_error *err)
{
    qd_triangle sums = moments->sums;
    qd_solver *solver = QD_TRY_NEW(qd_arena_alloc(context->arena, 1, sizeof *solver, err));
    float *diagonal = QD_TRY_NEW(qd_arena_alloc(context->arena, sums.size, sizeof *diagonal, err));
    bool has_data = false;
    for (size_t input = 0; input < sums.size; input++) {
        diagonal[input] = squares_of(moments, input);
        has_data |= diagonal[input] > 0;
    }
    if (!has_data)
        return qd_fail(err, QD_CONFLICT, "moments", "have seen nothing but zeros; collect a batch, or use qd_quantize");
    *out = solver;
    return qd_factor_moments(context, &(qd_moments_source){sums.size, diagonal, read_row, &sums}, damping, NULL,
                             &solver->factor, err);
}

double qd_solver_damping(const qd_solver *solver)
{
    return solver->factor.damping;
}

/* Fills in the format's global scale, if it lacks one. */
static qd_status solve(const qd_context *context, const qd_solver *solver, const qd_tensor *weights,
                       qd_quant_format *format, bool signed_scales, qd_quantized *out, double *output_sqnr_db,
                       qd_error *err)
{
    QD_TRY(qd_shape_check(&weights->shape, "weights", err));
    QD_TRY(qd_check_solvable(format, signed_scales, &weights->shape, err));
    QD_TRY(check_inputs(weights->shape.dims[1], solver->factor.lower.size, "weights", err));
    float amax = 0;
    QD_TRY(qd_extend_magnitude(context, &weights->shape, qd_whole_piece(weights), "weights", &amax, err));
    if (qd_format_lacks_global_scale(format))
        format->blocks.global_scale = qd_global_scale_for(format, amax);

    qd_arena *scratch QD_SCOPED = QD_TRY_NEW(qd_arena_sibling(context->arena, err));
    qd_solver_job job = {&(qd_context){context->kernels, scratch, context->workers}, &solver->factor,
                         .weights = weights};
    qd_solution solution;
    QD_TRY(qd_solution_new(context->arena, format, &weights->shape, &solution, err));
    QD_TRY(qd_solver_room_new(job.context, &weights->shape, format, &job.room, err));
    QD_TRY(qd_solve(&job, format, signed_scales, &solution, err));
    *out = solution.quantized;
    if (output_sqnr_db)
        *output_sqnr_db = qd_decibels(solution.output.signal, solution.output.noise);
    return QD_OK;
}

qd_status qd_solver_quantize(const qd_context *context, const qd_solver *solver, const qd_tensor *weights,
                             const qd_scheme *scheme, qd_element scale_element, bool signed_scales, qd_quantized *out,
                             double *output_sqnr_db, qd_error *err)
{
    if (scale_element != QD_F32 && scale_element != QD_F16 && scale_element != QD_BF16)
        return qd_fail(err, QD_INVALID, "scale_element", "must be QD_F32, QD_F16 or QD_BF16");
    if (qd_dtype_has_global_scale(scheme->dtype))
        return qd_fail(err, QD_INVALID, "dtype",
                       "nvfp4's codes mean nothing without their global scale; get it from qd_solver_quantize_blocks");
    qd_quant_format format = {.scheme = *scheme, .scale_element = scale_element};
    return solve(context, solver, weights, &format, signed_scales, out, output_sqnr_db, err);
}

qd_status qd_solver_quantize_blocks(const qd_context *context, const qd_solver *solver, const qd_tensor *weights,
                                    const qd_scheme *scheme, const qd_blocks *blocks, qd_quantized *out,
                                    float *global_scale, double *output_sqnr_db, qd_error *err)
{
    qd_quant_format format = qd_format_for_input(scheme, blocks, weights->element);
    QD_TRY(solve(context, solver, weights, &format, false, out, output_sqnr_db, err));
    *global_scale = format.blocks.global_scale;
    return QD_OK;
}
