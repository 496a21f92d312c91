/* Quantizing with the range or the mean of a stored calibrator, with or without feeding the calibrator first. */
#ifndef QD_API_CALIBRATION_STORED_RANGE_H
#define QD_API_CALIBRATION_STORED_RANGE_H

#include "api/calibration/settings_args.h"

/* Computes with a scheme and a range, and puts the result in `call->reply`. */
typedef qd_status (*qd_range_user)(qd_call *call, const void *args, const qd_scheme *scheme, const qd_range *range,
                                   qd_error *err);

typedef struct qd_calibrated {
    const char *session;
    const char *name;
    /* Overrides the calibrator's own scheme, except in qd_with_observed_range: there it must agree with a calibrator
     * that exists, and sets the scheme of a new one. */
    const qd_scheme_args *scheme;
    const qd_tensor *input; /* The tensor that the range is for. */
    qd_range_user use;
    const void *args; /* Passed to `use`. */
} qd_calibrated;

/* Calls `use` with the calibrator's range. Fails with QD_CONFLICT if the calibrator is empty, or has other channels
 * than the input. */
qd_status qd_with_calibrated_range(qd_call *call, const qd_calibrated *request, qd_error *err);

/* Feeds the input to the calibrator, making it if need be, and calls `use` with the range that results. The batch is
 * committed only if `use` succeeds. `use` is called again if another call moves the range before the commit. */
qd_status qd_with_observed_range(qd_call *call, const qd_calibrated *request, const qd_method_args *settings,
                                 qd_error *err);

/* For a retry of qd_with_observed_range that has counted already. It calls `use` with the calibrator's range as it now
 * is, and changes nothing. If the calibrator has been reset or deleted since, the range is that of the input alone. */
qd_status qd_with_recalled_range(qd_call *call, const qd_calibrated *request, const qd_method_args *settings,
                                 qd_error *err);

/* Sets `out` to the calibrator's mean, as a threshold for `input`. Fails with QD_CONFLICT if the calibrator keeps no
 * mean, is empty, or has channels that are not those of the input's last axis. */
qd_status qd_read_mean(qd_call *call, const char *session, const char *name, const qd_shape *input, qd_tensor *out,
                       qd_error *err);

#endif
