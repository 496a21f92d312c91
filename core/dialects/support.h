/* Helpers that the TensorFlow and OneFlow dialects share, for checking arguments and building a plan. */
#ifndef QD_CORE_DIALECTS_SUPPORT_H
#define QD_CORE_DIALECTS_SUPPORT_H

#include "core/plan.h"

/* Writable storage for a plan's arrays, under the names that they have in qd_plan. A dialect fills the arrays that it
 * needs, and points its plan at those. */
typedef struct qd_terms {
    float *input_low, *input_high, *origin, *factor, *before, *after, *zero, *step, *base;
} qd_terms;

qd_status qd_terms_new(qd_arena *arena, size_t groups, qd_terms *out, qd_error *err);

/* Makes `out` a float32 tensor that holds only `value`. `shape` must have exactly one element, like [] or [1]. */
qd_status qd_single_float(qd_arena *arena, const qd_shape *shape, float value, qd_tensor *out, qd_error *err);

/* Reads the value of a float32 tensor. Fails unless the tensor has exactly one element, and that is finite. */
qd_status qd_read_single(const qd_context *context, const qd_tensor *tensor, const char *field, float *out,
                         qd_error *err);

#endif
