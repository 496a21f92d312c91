/* The table of calibration methods. Other code asks a method's row, and never tests which method it is. */
#ifndef QD_CORE_CALIBRATE_METHODS_METHODS_H
#define QD_CORE_CALIBRATE_METHODS_METHODS_H

#include <math.h>

#include "core/calibrate/histogram.h"
#include "quantd/calibrator.h"

/* The data as a method's search for a threshold sees it. At least one value is not 0. */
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

/* A search sets `out` to its threshold, the magnitude at which a calibrator clips, and leaves its scratch space in the
 * context's arena. docs/calibration.md defines each. */
typedef qd_status qd_threshold_search(const qd_context *context, const qd_calibrator_settings *settings,
                                      const qd_distribution *data, float *out, qd_error *err);

qd_threshold_search qd_percentile_threshold, qd_entropy_threshold, qd_mse_threshold;

/* What a calibrator remembers of its batches. */
typedef enum qd_statistic {
    QD_KEEPS_EXTREMES,  /* The least and greatest value of each channel. */
    QD_KEEPS_AVERAGE,   /* Moving averages of each batch's extremes. */
    QD_KEEPS_HISTOGRAM, /* The extremes and a histogram, both of the whole tensor. */
    QD_KEEPS_MOMENTS,   /* The whole tensor's extremes, and the matrix of core/solver/gram.h, which is stored apart. */
    QD_KEEPS_SUMS,      /* The extremes and the exact sum of each channel. */
} qd_statistic;

typedef struct qd_method_traits {
    qd_statistic keeps;
    bool needs_integer_codes;    /* Its search assumes codes that are evenly spaced. */
    qd_threshold_search *search; /* NULL for a method that clips nothing. */
} qd_method_traits;

/* Both are indexed by qd_calibration_method. The names end with NULL, as a route's list of choices does. */
extern const qd_method_traits qd_methods[];
extern const char *const qd_method_names[];
extern const size_t qd_method_count;

static inline bool qd_keeps_histogram(const qd_calibrator_settings *settings)
{
    return qd_methods[settings->method].keeps == QD_KEEPS_HISTOGRAM;
}

static inline bool qd_keeps_moments(const qd_calibrator_settings *settings)
{
    return qd_methods[settings->method].keeps == QD_KEEPS_MOMENTS;
}

static inline bool qd_keeps_sums(const qd_calibrator_settings *settings)
{
    return qd_methods[settings->method].keeps == QD_KEEPS_SUMS;
}

/* Whether the method counts on every row having all of its values, so that none can be skipped. */
static inline bool qd_needs_whole_rows(const qd_calibrator_settings *settings)
{
    return qd_keeps_moments(settings) || qd_keeps_sums(settings);
}

static inline bool qd_keeps_average(const qd_calibrator_settings *settings)
{
    return qd_methods[settings->method].keeps == QD_KEEPS_AVERAGE;
}

#endif
