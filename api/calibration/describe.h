/* Describes calibrators in replies. A calibrator that has seen no value has null for its ranges. Once it has seen any,
 * a channel without values shows 0. */
#ifndef QD_API_CALIBRATION_DESCRIBE_H
#define QD_API_CALIBRATION_DESCRIBE_H

#include "api/calibration/calibrator_record.h"

/* Returns each group's largest magnitude, or NULL if memory runs out. */
float *qd_observed_amaxs(qd_arena *arena, const qd_summary *summary, qd_error *err);

/* Each qd_put_ function below adds members to `object`. */

/* Adds `batches`, `count`, `skipped`, `min`, `max` and `observed_amax`, and for moments `inputs` and `rows`. The values
 * are copied into `arena`. */
qd_status qd_put_progress(qd_arena *arena, qd_value *object, const qd_summary *summary, qd_error *err);

/* Adds all that qd_put_progress does, `rank`, `frozen`, the settings, and the `amax`, `scale` and `zero_point` that
 * `settings` choose from the stored summary. A histogram adds `sqnr_db` and `zeroed_share`, and sums add `mean`. */
qd_status qd_put_description(const qd_call *call, qd_value *object, const qd_stored_calibrator *stored,
                             const qd_calibrator_settings *settings, qd_error *err);

void qd_put_amaxs(qd_value *object, const qd_calibrator_record *record); /* Adds nothing without track_amax. */

qd_status qd_put_histogram(qd_arena *arena, qd_value *object, const qd_stored_calibrator *stored, qd_error *err);

/* Works out the settings to read each calibrator of `list` with. `reading` applies only to the calibrators that keep a
 * histogram. If none does, it applies to all, so that an impossible method is refused and not ignored. `scheme` may be
 * NULL. */
qd_status qd_settings_for_list(qd_arena *arena, const qd_calibrator_list *list, const qd_reading_args *reading,
                               const qd_scheme_args *scheme, qd_calibrator_settings **settings, qd_error *err);

#endif
