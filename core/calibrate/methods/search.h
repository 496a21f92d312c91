/* The searches for a threshold, which is the magnitude at which a calibrator clips. docs/calibration.md defines each.
 */
#ifndef QD_CORE_CALIBRATE_METHODS_SEARCH_H
#define QD_CORE_CALIBRATE_METHODS_SEARCH_H

#include <math.h>

#include "core/calibrate/histogram.h"
#include "quantd/calibrator.h"

/* All that a search may know of the data. At least one value is not 0. */
typedef struct qd_distribution {
    const qd_histogram *histogram;
    uint64_t count;
    float min, max;
} qd_distribution;

static inline float qd_largest_magnitude(const qd_distribution *data)
{
    return fmaxf(fabsf(data->min), fabsf(data->max));
}

/* Clamps `value` to the range from -limit to limit. Adding 0 turns -0 into +0. */
static inline float qd_clamp_magnitude(float value, float limit)
{
    return (value > limit ? limit : value < -limit ? -limit : value) + 0.0F;
}

/* A search sets `out` to its threshold, and leaves its scratch space in the context's arena. */
typedef qd_status qd_threshold_search(const qd_context *context, const qd_calibrator_settings *settings,
                                      const qd_distribution *data, float *out, qd_error *err);

qd_threshold_search qd_percentile_threshold, qd_entropy_threshold, qd_mse_threshold;

#endif
