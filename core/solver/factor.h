/* Factors second moments, once for all the weights that take the same inputs. docs/solver.md has the method.
 *
 * The inputs are put in the order of their rising sums of squares, and the index of an input in that order is its
 * position. The damped moments are then L D L^T, where L is a lower triangle with 1 on its diagonal. */
#ifndef QD_CORE_SOLVER_FACTOR_H
#define QD_CORE_SOLVER_FACTOR_H

#include "core/solver/monitor.h"
#include "core/solver/triangle.h"
#include "quantd/context.h"

/* Moments that need not be in memory. They have passed qd_check_moments_row. */
typedef struct qd_moments_source {
    size_t inputs;
    const float *diagonal;
    /* Points `sums` at a row of the lower triangle, until the next call. Rows are read in order, perhaps many times. */
    qd_status (*read_row)(void *state, size_t row, const float **sums, qd_error *err);
    void *state;
} qd_moments_source;

typedef struct qd_factor {
    qd_triangle lower; /* L. */
    /* These three have an item for each position. */
    uint32_t *inputs; /* The input that stands there. */
    /* D: what a squared error there adds to the output's, once the weights at the lower positions have made up for
     * it. */
    float *importance;
    float *added; /* What damping added to the diagonal. */

    size_t dead;    /* How many inputs were always 0. They have the first positions. */
    float median;   /* The median sum of squares of the inputs that are not dead, divided by `unit`. */
    double unit;    /* The moments were divided by this, so that the work stays far from overflow. */
    double damping; /* The damping that was used, which is more than was asked for if that did not factor. */
} qd_factor;

/* About how much memory, and how many floating-point operations, a factor takes. */
size_t qd_factor_bytes(size_t inputs);
double qd_factor_operations(size_t inputs);

/* QD_INVALID unless `damping` is from 0 to 1000. */
qd_status qd_check_damping(double damping, qd_error *err);

/* Makes the factor in the context's arena. Its bits do not depend on the number of threads. */
qd_status qd_factor_moments(const qd_context *context, const qd_moments_source *source, double damping,
                            const qd_monitor *monitor, qd_factor *out, qd_error *err);

#endif
