/* Chooses a layer's codes from its inputs, by GPTQ: collect their moments, make a solver, and give it the weights.
 *
 * These functions are in libquantd-solver, which needs OpenBLAS. They split their work over the context's workers, so
 * keep OpenBLAS to one thread of its own, as with OPENBLAS_NUM_THREADS=1. The results then do not depend on the number
 * of workers. */
#ifndef QUANTD_SOLVER_H
#define QUANTD_SOLVER_H

#include "quantd/blocks.h"

/* The sum of x x^T over a layer's input vectors x. Use from one thread at a time. */
typedef struct qd_moments qd_moments;

/* Makes empty moments for 1 to 32,768 inputs, in about 2 * inputs^2 bytes. Release them with qd_moments_free. */
QD_API qd_status qd_moments_new(size_t inputs, qd_moments **out, qd_error *err);

/* Adds a batch of the shape [..., inputs], and leaves nothing in the context's arena. On failure `moments` is
 * unchanged: QD_CONFLICT for another number of inputs, and QD_NOT_FINITE for a NaN, an infinity, or sums that would
 * overflow float32. */
QD_API qd_status qd_moments_collect(const qd_context *context, qd_moments *moments, const qd_tensor *batch,
                                    qd_error *err);

/* Adds all that `other` has seen, and fails as qd_moments_collect does. */
QD_API qd_status qd_moments_merge(qd_moments *moments, const qd_moments *other, qd_error *err);

QD_API void qd_moments_free(qd_moments *moments); /* Accepts NULL. */

/* Moments after their factoring. One solver serves every weight matrix that is multiplied by the same inputs. It is
 * constant, so any number of threads may share it. */
typedef struct qd_solver qd_solver;

/* Makes a solver that lives in the context's arena, and does not borrow `moments`. `damping` is from 0 to 1000, and 0.1
 * suits most models. QD_CONFLICT if the moments have seen nothing but zeros. */
QD_API qd_status qd_solver_new(const qd_context *context, const qd_moments *moments, double damping,
                               const qd_solver **out, qd_error *err);

/* The damping that was used. It is more than was asked for if that was too little to factor the moments. */
QD_API double qd_solver_damping(const qd_solver *solver);

/* Quantizes a matrix of [outputs, inputs] to a dtype of up to 8 bits, with a scale for each row (`axes` is {0}) or for
 * each block of a row. The scales are returned as float32, but are rounded to `scale_element`, which is QD_F32, QD_F16
 * or QD_BF16. `signed_scales` lets scales be negative, and needs a symmetric `int` dtype without `narrow_range`; read
 * such codes with qd_dequantize_signed. Unless `output_sqnr_db` is NULL, it gets the ratio in dB of the layer's squared
 * outputs to their squared errors, over the inputs that the moments saw. */
QD_API qd_status qd_solver_quantize(const qd_context *context, const qd_solver *solver, const qd_tensor *weights,
                                    const qd_scheme *scheme, qd_element scale_element, bool signed_scales,
                                    qd_quantized *out, double *output_sqnr_db, qd_error *err);

/* The same for the formats of quantd/blocks.h, whose scales are never negative. `blocks` may be NULL, and
 * `*global_scale` gets what qd_quantize_blocks would give. */
QD_API qd_status qd_solver_quantize_blocks(const qd_context *context, const qd_solver *solver, const qd_tensor *weights,
                                           const qd_scheme *scheme, const qd_blocks *blocks, qd_quantized *out,
                                           float *global_scale, double *output_sqnr_db, qd_error *err);

#endif
