/* Calibrators in replies. What has seen no value at all is null, and a channel that has seen none is 0. */
#ifndef QD_API_CALIBRATION_DESCRIBE_H
#define QD_API_CALIBRATION_DESCRIBE_H

#include "api/calibration/calibrator_record.h"

/* Each group's largest magnitude, or NULL. */
float *qd_observed_amaxs(qd_arena *arena, const qd_summary *summary, qd_error *err);

/* Each adds members to `object`. */

/* `batches`, `count`, `skipped`, `min`, `max` and `observed_amax`, copied into `arena`. */
qd_status qd_put_progress(qd_arena *arena, qd_value *object, const qd_summary *summary, qd_error *err);

/* Those, `settings`, and the `amax`, `scale` and `zero_point` that `settings` choose. */
qd_status qd_put_description(const qd_call *call, qd_value *object, const qd_stored_calibrator *stored,
                             const qd_calibrator_settings *settings, qd_error *err);

void qd_put_amaxs(qd_value *object, const qd_calibrator_record *record); /* If it keeps them. */

qd_status qd_put_histogram(qd_arena *arena, qd_value *object, const qd_stored_calibrator *stored, qd_error *err);

/* Sets each of `settings`, for a call that reads all of `list` at once. `reading` is for the histograms among them;
 * if there is none, the others must answer for it. `scheme` may be NULL. */
qd_status qd_settings_for_list(qd_arena *arena, const qd_calibrator_list *list, const qd_reading_args *reading,
                               const qd_scheme_args *scheme, qd_calibrator_settings **settings, qd_error *err);

#endif
