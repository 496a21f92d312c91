/* Computing with a stored calibrator's range. */
#ifndef QD_API_CALIBRATION_CALIBRATED_H
#define QD_API_CALIBRATION_CALIBRATED_H

#include "api/route.h"
#include "api/scheme_args.h"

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

/* The calibrator settings beyond the scheme. */
typedef struct qd_method_args {
    qd_int_arg method;
    qd_number_arg percentile;
    qd_number_arg averaging_constant;
    qd_bool_arg track_amax;
    qd_int_arg non_finite;
} qd_method_args;

extern const qd_field qd_method_fields[]; /* For a QD_FIELD_GROUP. */

/* Feeds the input to the calibrator, making it if need be, and calls `use` with the range that results.
 * The batch is committed only if `use` succeeds. */
qd_status qd_with_observed_range(qd_call *call, const qd_calibrated *request, const qd_method_args *settings,
                                 qd_error *err);

#endif
