/* OneFlow's four quantization modules, as its float32 CPU kernels compute them on x86-64.
 *
 * Tensors are borrowed, and results live in the context's arena. `input` may have any element; every other tensor is
 * float32, codes and zero points too. Errors name OneFlow's own arguments. */
#ifndef QD_CORE_DIALECTS_ONEFLOW_H
#define QD_CORE_DIALECTS_ONEFLOW_H

#include "core/tensor.h"

typedef enum qd_oneflow_formula { QD_ONEFLOW_GOOGLE, QD_ONEFLOW_CAMBRICON } qd_oneflow_formula;

typedef struct qd_oneflow_scheme {
    qd_oneflow_formula formula;
    int bits;
    bool affine; /* Cambricon ignores it. */
} qd_oneflow_scheme;

/* One element each, or one for each index of dimension 0. Under cambricon, `scale` is a power of two's exponent. */
typedef struct qd_oneflow_scales {
    qd_tensor scale;
    qd_tensor zero_point;
} qd_oneflow_scales;

qd_status qd_oneflow_quantization(const qd_context *context, const qd_tensor *input, const qd_oneflow_scheme *scheme,
                                  const qd_oneflow_scales *scales, qd_tensor *output, qd_error *err);

qd_status qd_oneflow_fake_quantization(const qd_context *context, const qd_tensor *input,
                                       const qd_oneflow_scheme *scheme, const qd_oneflow_scales *scales,
                                       qd_tensor *output, qd_error *err);

qd_status qd_oneflow_min_max_observer(const qd_context *context, const qd_tensor *input,
                                      const qd_oneflow_scheme *scheme, bool per_layer, qd_oneflow_scales *out,
                                      qd_error *err);

typedef struct qd_oneflow_schedule {
    bool training;
    qd_tensor current_train_step; /* One integer, in any element. */
    int64_t stop_update_after_iters;
    float momentum; /* The weight of the old value. */
} qd_oneflow_schedule;

/* One element each. */
typedef struct qd_oneflow_average {
    qd_tensor moving_max;
    qd_tensor moving_min;
} qd_oneflow_average;

/* Replaces `average` with the next: moved towards the extremes of `input`, unless `schedule` has stopped it. */
qd_status qd_oneflow_moving_average_observer(const qd_context *context, const qd_tensor *input,
                                             const qd_oneflow_scheme *scheme, const qd_oneflow_schedule *schedule,
                                             qd_oneflow_average *average, qd_oneflow_scales *out, qd_error *err);

#endif
