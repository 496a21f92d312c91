/* Computing with a stored calibrator's range. */
#ifndef QD_API_CALIBRATION_STORED_RANGE_H
#define QD_API_CALIBRATION_STORED_RANGE_H

#include "api/calibration/settings_args.h"

/* What is done with the range: it fills `call->reply`. */
typedef qd_status (*qd_range_user)(qd_call *call, const void *args, const qd_scheme *scheme, const qd_range *range,
                                   qd_error *err);

typedef struct qd_calibrated {
    const char *session;
    const char *name;
    const qd_scheme_args *scheme; /* Laid over the calibrator's own. */
    const qd_tensor *input;       /* The tensor that the range is for. */
    qd_range_user use;
    const void *args; /* Passed to `use`. */
} qd_calibrated;

/* Calls `use` with the calibrator's range. QD_CONFLICT if it is empty, or its channels are not the input's. */
qd_status qd_with_calibrated_range(qd_call *call, const qd_calibrated *request, qd_error *err);

/* Feeds the input to the calibrator, making it if need be, and calls `use` with the range that results.
 * The batch is committed only if `use` succeeds. */
qd_status qd_with_observed_range(qd_call *call, const qd_calibrated *request, const qd_method_args *settings,
                                 qd_error *err);

#endif
