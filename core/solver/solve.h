/* Chooses a matrix's codes for the least error in its layer's output, by GPTQ, and measures that error for any codes.
 * docs/solver.md has the method. */
#ifndef QD_CORE_SOLVER_SOLVE_H
#define QD_CORE_SOLVER_SOLVE_H

#include "core/schemes/quant_format.h"
#include "core/solver/factor.h"

/* The sums, over all the rows that the moments saw, of the layer's squared outputs and of their squared errors. */
typedef struct qd_output_error {
    double signal;
    double noise;
} qd_output_error;

/* Room for some threads to work on matrices of one width. A solve allocates nothing else, but for the ranges of groups
 * that span rows. */
typedef struct qd_solver_room qd_solver_room;

typedef struct qd_solution {
    qd_quantized quantized; /* The codes are not packed. */
    qd_report report;
    qd_output_error output;
} qd_solution;

/* Whether the scheme has one more code on one side of 0 than on the other, which a negative scale can put to use. */
static inline bool qd_gains_from_signed_scales(const qd_scheme *scheme)
{
    return scheme->symmetric && scheme->dtype.kind == QD_DTYPE_INT && !scheme->narrow_range;
}

/* QD_INVALID unless the solver can choose codes of `format`, with negative scales allowed if `signed_scales`, for a
 * tensor of `shape`. */
qd_status qd_check_solvable(const qd_quant_format *format, bool signed_scales, const qd_shape *shape, qd_error *err);

/* About how many floating-point operations a matrix takes, whether it is solved or measured. */
double qd_solve_operations(const qd_shape *shape);

/* Makes room in the context's arena for matrices with the columns of the shape `largest`, and at most its rows. They
 * are solved for `format`, or only measured if that is NULL. */
qd_status qd_solver_room_new(const qd_context *context, const qd_shape *largest, const qd_quant_format *format,
                             qd_solver_room **out, qd_error *err);

/* Allocates the tensors that qd_solve fills. */
qd_status qd_solution_new(qd_arena *arena, const qd_quant_format *format, const qd_shape *shape, qd_solution *out,
                          qd_error *err);

typedef struct qd_solver_job {
    const qd_context *context;
    const qd_factor *factor;
    qd_solver_room *room;
    const qd_monitor *monitor; /* May be NULL. */
    const qd_tensor *weights;  /* A finite matrix of any element, with a column for each of the factor's inputs. */
} qd_solver_job;

/* `format` must have its global scale, if the dtype has one. The result does not depend on the number of threads.
 * QD_NOT_FINITE if the weights are so large that it overflows. */
qd_status qd_solve(const qd_solver_job *job, const qd_quant_format *format, bool signed_scales, qd_solution *out,
                   qd_error *err);

/* Measures the error in the layer's output when `restored`, a matrix of the same shape, takes the place of the
 * weights. */
qd_status qd_measure_output_error(const qd_solver_job *job, const float *restored, qd_output_error *out, qd_error *err);

#endif
