/* Reads a calibrator's settings from a request's parameters, and writes them into a reply. */
#ifndef QD_API_CALIBRATION_SETTINGS_ARGS_H
#define QD_API_CALIBRATION_SETTINGS_ARGS_H

#include "api/params/scheme_args.h"
#include "api/route.h"
#include "core/calibrate/stored.h"

/* The calibrator settings beyond the scheme. */
typedef struct qd_method_args {
    qd_int_arg method;
    qd_number_arg percentile;
    qd_number_arg averaging_constant;
    qd_bool_arg track_amax;
    qd_int_arg non_finite;
} qd_method_args;

extern const qd_field qd_method_fields[]; /* A route includes these in its own list, as a group. */

typedef struct qd_settings_args {
    qd_method_args method;
    qd_scheme_args scheme;
} qd_settings_args;

extern const qd_field qd_settings_fields[]; /* A route includes these in its own list, as a group. */

/* An empty calibrator with the settings that `args` ask for. */
qd_status qd_calibrator_from_args(const qd_settings_args *args, qd_stored_calibrator *out, qd_error *err);

/* QD_CONFLICT if `args` contradict the stored settings, and QD_INVALID if no calibrator could have them. `rank` is that
 * of the calibrator's batches, or QD_UNKNOWN_RANK. */
qd_status qd_check_same_settings(const qd_settings_args *args, const qd_stored_calibrator *stored, size_t rank,
                                 qd_error *err);

/* The parameters that choose a range from a stored histogram by another method than the calibrator's own. */
typedef struct qd_reading_args {
    qd_int_arg method;
    qd_number_arg percentile;
} qd_reading_args;

extern const qd_field qd_reading_fields[]; /* A route includes these in its own list, as a group. */

/* The stored settings, overridden by what `reading` and `scheme` give; either may be NULL. QD_CONFLICT if the stored
 * summary lacks what the resulting method needs. */
qd_status qd_settings_for_reading(const qd_stored_calibrator *stored, const qd_reading_args *reading,
                                  const qd_scheme_args *scheme, qd_calibrator_settings *out, qd_error *err);

/* Adds members to `object`, which qd_calibrator_from_args reads back as the same settings. */
void qd_put_settings(qd_value *object, const qd_calibrator_settings *settings, bool track_amax);

#endif
