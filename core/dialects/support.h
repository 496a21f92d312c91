/* What the dialects share on their way to a plan. */
#ifndef QD_CORE_DIALECTS_SUPPORT_H
#define QD_CORE_DIALECTS_SUPPORT_H

#include "core/plan.h"

/* Writable room for the arrays of a plan, under the same names. A dialect fills and hands on those that it needs. */
typedef struct qd_terms {
    float *input_low, *input_high, *origin, *factor, *before, *after, *zero, *step, *base;
} qd_terms;

qd_status qd_terms_new(qd_arena *arena, size_t groups, qd_terms *out, qd_error *err);

/* Fills in `out` as a float32 tensor, with the one value `value`. `shape` has one element. */
qd_status qd_single_float(qd_arena *arena, const qd_shape *shape, float value, qd_tensor *out, qd_error *err);

/* The value of a float32 tensor that must have one element, a finite one. */
qd_status qd_read_single(const qd_context *context, const qd_tensor *tensor, const char *field, float *out,
                         qd_error *err);

/* Runs qd_plan_fake_quantize into a new tensor. */
qd_status qd_fake_quantized(const qd_plan_job *job, const qd_tensor *input, qd_tensor *output, qd_error *err);

/* `tensor` in the integer `element`: itself if it is already, else a copy made without passing through float32.
 * QD_UNUSABLE, with the index, for a value that `element` does not hold. `element` is one that a plan can write. */
qd_status qd_tensor_to_integers(const qd_context *context, const qd_tensor *tensor, qd_element element,
                                const char *field, qd_tensor *out, qd_error *err);

/* Converts `n` elements of any type. Only a 64-bit integer past 2^53 is rounded. */
void qd_widen_to_doubles(const qd_kernels *kernels, qd_element element, size_t n, const void *source, double *out);

/* Rounds finite numbers in place to the nearest bfloat16, ties to even. The greatest become infinite. */
void qd_round_to_bfloat16(size_t n, float *values);

#endif
