/* What follows from a calibrator's settings. */
#ifndef QD_CORE_CALIBRATE_SETTINGS_H
#define QD_CORE_CALIBRATE_SETTINGS_H

#include "core/common.h"
#include "quantd/calibrator.h"

static inline bool qd_keeps_histogram(const qd_calibrator_settings *settings)
{
    return settings->method >= QD_CALIBRATE_PERCENTILE;
}

static inline bool qd_keeps_average(const qd_calibrator_settings *settings)
{
    return settings->method == QD_CALIBRATE_MOVING_AVERAGE;
}

qd_status qd_settings_check(const qd_calibrator_settings *settings, qd_error *err);

#define QD_UNKNOWN_RANK SIZE_MAX

/* Whether both keep the same dimensions of a tensor of `rank`, however they spell and order them. */
bool qd_same_axes(const qd_scheme *a, const qd_scheme *b, size_t rank);

/* The name of the first setting in which they differ for a tensor of `rank`, or NULL. One that the method never reads
 * does not count. */
const char *qd_settings_difference(const qd_calibrator_settings *a, const qd_calibrator_settings *b, size_t rank);

#endif
