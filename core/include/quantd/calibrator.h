/* A calibrator watches batches and says which range to quantize them to.
 *
 * Its memory does not grow with the data. For every method but the moving average, the answer is the same bits for any
 * order and split of the same values, so threads may each fill a calibrator and merge them afterwards. */
#ifndef QUANTD_CALIBRATOR_H
#define QUANTD_CALIBRATOR_H

#include "quantd/quantize.h"

/* The numbers of these methods never change. Percentile, entropy and mse keep one histogram for the whole tensor, so
 * their scheme must have no axis. */
typedef enum qd_calibration_method {
    QD_CALIBRATE_MAX,
    QD_CALIBRATE_MOVING_AVERAGE,
    QD_CALIBRATE_PERCENTILE,
    QD_CALIBRATE_ENTROPY,
    QD_CALIBRATE_MSE,
    QD_CALIBRATE_MOMENTS, /* Only the daemon takes this. A program uses the qd_moments of quantd/solver.h. */
    QD_CALIBRATE_MEAN,    /* The range of `max`, and each channel's mean. It cannot skip values. */
} qd_calibration_method;

typedef struct qd_calibrator_settings {
    qd_scheme scheme; /* It must have no `block_size`, and its dtype must not be `binary`. */
    qd_calibration_method method;
    double percentile;        /* In (0, 100]. */
    float averaging_constant; /* A new batch's weight in the moving average, in (0, 1]. */
    bool skip_non_finite;     /* Leaves out NaN and infinities, which are otherwise refused. */
} qd_calibrator_settings;

/* The `max` method for `scheme`, with a percentile of 99.99 and an averaging constant of 0.01. */
QD_API qd_calibrator_settings qd_calibrator_settings_default(const qd_scheme *scheme);

typedef struct qd_calibrator qd_calibrator; /* Use from one thread at a time. */

/* Makes an empty calibrator, copying `settings`. Release it with qd_calibrator_free. */
QD_API qd_status qd_calibrator_new(const qd_calibrator_settings *settings, qd_calibrator **out, qd_error *err);

/* Adds one batch, which is only borrowed, and leaves nothing in the context's arena. On failure `calibrator` is
 * unchanged: QD_CONFLICT if the channels differ from earlier batches, QD_NOT_FINITE for a NaN or an infinity,
 * QD_UNUSABLE for negative data in an unsigned scheme. */
QD_API qd_status qd_calibrator_collect(const qd_context *context, qd_calibrator *calibrator, const qd_tensor *batch,
                                       qd_error *err);

/* Adds all that `other` has seen. QD_CONFLICT, with `calibrator` unchanged, if their settings or channels differ, or
 * both hold a moving average. */
QD_API qd_status qd_calibrator_merge(qd_calibrator *calibrator, const qd_calibrator *other, qd_error *err);

/* Sets `out` to a range of only `min` and `max`, to give to qd_quantize with the calibrator's scheme. Those tensors
 * live in the context's arena. A channel that has seen no value has 0 for both. QD_CONFLICT if no channel has seen a
 * value. */
QD_API qd_status qd_calibrator_range(const qd_context *context, const qd_calibrator *calibrator, qd_range *out,
                                     qd_error *err);

/* Sets `out` to each channel's mean, as float32 in the context's arena, to give to qd_binarize. QD_CONFLICT unless the
 * method is QD_CALIBRATE_MEAN and the calibrator has seen a value. */
QD_API qd_status qd_calibrator_mean(const qd_context *context, const qd_calibrator *calibrator, qd_tensor *out,
                                    qd_error *err);

QD_API void qd_calibrator_free(qd_calibrator *calibrator); /* Accepts NULL. */

#endif
