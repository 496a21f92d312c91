/* OneFlow's four quantization modules, matching its float32 CPU kernels on x86-64 bit for bit.
 *
 * Tensors are borrowed, and results live in the context's arena. `input` and `current_train_step` may have any element
 * type. Every other tensor is float32, even codes and zero points, as in OneFlow. Errors use OneFlow's names for the
 * arguments. */
#ifndef QD_CORE_DIALECTS_ONEFLOW_H
#define QD_CORE_DIALECTS_ONEFLOW_H

#include "core/tensor.h"

typedef enum qd_oneflow_formula { QD_ONEFLOW_GOOGLE, QD_ONEFLOW_CAMBRICON } qd_oneflow_formula;

typedef struct qd_oneflow_scheme {
    qd_oneflow_formula formula;
    int bits;    /* Must be from 2 to 8. */
    bool affine; /* Unsigned codes with a zero point. The cambricon formula ignores this. */
} qd_oneflow_scheme;

/* Each tensor has one element, or one for each index along the input's dimension 0. Under the cambricon formula,
 * `scale` holds an exponent, and the real scale is 2 to that power. */
typedef struct qd_oneflow_scales {
    qd_tensor scale;
    qd_tensor zero_point;
} qd_oneflow_scales;

/* With `keep_codes` this is OneFlow's quantization, which returns the codes as floats. Without it, this is
 * fake_quantization, which returns the values that the codes stand for. */
qd_status qd_oneflow_quantize(const qd_context *context, const qd_tensor *input, const qd_oneflow_scheme *scheme,
                              const qd_oneflow_scales *scales, bool keep_codes, qd_tensor *output, qd_error *err);

qd_status qd_oneflow_min_max_observer(const qd_context *context, const qd_tensor *input,
                                      const qd_oneflow_scheme *scheme, bool per_layer, qd_oneflow_scales *out,
                                      qd_error *err);

typedef struct qd_oneflow_schedule {
    bool training;
    qd_tensor current_train_step; /* One integer, in any element type. */
    int64_t stop_update_after_iters;
    float momentum; /* The weight of the old average in the new one. */
} qd_oneflow_schedule;

/* Each tensor has one element. */
typedef struct qd_oneflow_average {
    qd_tensor moving_max;
    qd_tensor moving_min;
} qd_oneflow_average;

/* Moves `average` towards the extremes of `input`, if `schedule` is training and its step is not past
 * `stop_update_after_iters`. Then derives the scale and zero point from `average`. */
qd_status qd_oneflow_moving_average_observer(const qd_context *context, const qd_tensor *input,
                                             const qd_oneflow_scheme *scheme, const qd_oneflow_schedule *schedule,
                                             qd_oneflow_average *average, qd_oneflow_scales *out, qd_error *err);

#endif
