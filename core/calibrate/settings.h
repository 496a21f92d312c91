/* Checks and compares calibrators' settings. */
#ifndef QD_CORE_CALIBRATE_SETTINGS_H
#define QD_CORE_CALIBRATE_SETTINGS_H

#include "core/calibrate/methods/methods.h"
#include "core/schemes/quant_format.h"

/* QD_INVALID if a setting is out of range, or contradicts another. */
qd_status qd_settings_check(const qd_calibrator_settings *settings, qd_error *err);

/* Checks the settings of a calibrator that is made without a batch. Beyond qd_settings_check, it refuses axes that no
 * batch could have, such as 0 twice. Stores and state files may hold calibrators with such axes, and must still open,
 * so they get only qd_settings_check. */
qd_status qd_settings_check_new(const qd_calibrator_settings *settings, qd_error *err);

/* As qd_format_difference, for all the settings. `percentile` is compared only if the method keeps a histogram, and
 * `averaging_constant` only for a moving average. */
const char *qd_settings_difference(const qd_calibrator_settings *a, const qd_calibrator_settings *b, size_t rank,
                                   qd_label *value);

#endif
