/* Checks and compares calibrators' settings. */
#ifndef QD_CORE_CALIBRATE_SETTINGS_H
#define QD_CORE_CALIBRATE_SETTINGS_H

#include "core/calibrate/methods/methods.h"
#include "core/schemes/quant_format.h"

/* QD_INVALID if a setting is out of range, or contradicts another. */
qd_status qd_settings_check(const qd_calibrator_settings *settings, qd_error *err);

/* qd_settings_check for a calibrator that is made without a batch, which also refuses axes that fit no batch, such
 * as 0 twice. Stores and state files may hold such calibrators, and must still open, so they are not checked for
 * this. */
qd_status qd_settings_check_new(const qd_calibrator_settings *settings, qd_error *err);

/* As qd_format_difference, for all the settings. A setting that the method of `a` never reads is not compared. */
const char *qd_settings_difference(const qd_calibrator_settings *a, const qd_calibrator_settings *b, size_t rank,
                                   qd_label *value);

#endif
