/* Sums the second moments of a layer's inputs: the matrix X^T X, where each row of X is one input vector. */
#ifndef QD_CORE_SOLVER_GRAM_H
#define QD_CORE_SOLVER_GRAM_H

#include "core/convert.h"
#include "core/solver/triangle.h"

/* Gathers elements until they are enough rows for OpenBLAS to multiply at full speed. */
typedef struct qd_gram {
    const qd_context *context;
    const qd_triangle *sums;
    float *waiting;
    size_t capacity, count; /* Both count the elements in `waiting`, without the padding of its rows. */
} qd_gram;

/* The length of the last dimension. QD_INVALID if there is none or it is 0, and QD_TOO_LARGE past QD_MAX_INPUTS. */
qd_status qd_batch_inputs(const qd_shape *shape, size_t *out, qd_error *err);

/* Prepares to add a batch of `elements`, in rows of `sums->size`, to `sums`. The buffer is in the context's arena. */
qd_status qd_gram_begin(qd_gram *gram, const qd_context *context, const qd_triangle *sums, size_t elements,
                        qd_error *err);

/* Takes as much from the front of `piece` as the buffer has room for, and returns whether it is now full. The elements
 * must be finite. */
bool qd_gram_take(qd_gram *gram, qd_piece *piece);

/* Adds the rows in the buffer to the sums, and empties it. Call it when the buffer is full, and after the batch. The
 * result does not depend on the number of threads. A sum that overflows becomes infinite or NaN. */
void qd_gram_flush(qd_gram *gram);

/* Checks that the start of a row of sums, up to its diagonal element, is what real inputs could have given:
 * QD_NOT_FINITE if a sum is not finite, and QD_INVALID if it is otherwise impossible. Rows must come in order. `roots`
 * has room for a float for each row, and carries what is needed of the earlier rows. */
qd_status qd_check_moments_row(const qd_kernels *kernels, size_t row, const float *sums, float *roots, qd_error *err);

#endif
