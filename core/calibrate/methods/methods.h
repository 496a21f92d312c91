/* The table of calibration methods. Other code asks a method's row, and never tests which method it is. */
#ifndef QD_CORE_CALIBRATE_METHODS_METHODS_H
#define QD_CORE_CALIBRATE_METHODS_METHODS_H

#include "core/calibrate/methods/search.h"

/* What a calibrator remembers of its batches. */
typedef enum qd_statistic {
    QD_KEEPS_EXTREMES,  /* The least and greatest value of each channel. */
    QD_KEEPS_AVERAGE,   /* Moving averages of each batch's extremes. */
    QD_KEEPS_HISTOGRAM, /* The extremes and a histogram, both of the whole tensor. */
} qd_statistic;

typedef struct qd_method_traits {
    qd_statistic keeps;
    qd_threshold_search *search; /* NULL for a method that clips nothing. */
    bool needs_integer_codes;    /* Its search assumes codes that are evenly spaced. */
} qd_method_traits;

/* Both are indexed by qd_calibration_method. The names end with NULL, as a route's list of choices does. */
extern const qd_method_traits qd_methods[];
extern const char *const qd_method_names[];
extern const size_t qd_method_count;

static inline bool qd_keeps_histogram(const qd_calibrator_settings *settings)
{
    return qd_methods[settings->method].keeps == QD_KEEPS_HISTOGRAM;
}

static inline bool qd_keeps_average(const qd_calibrator_settings *settings)
{
    return qd_methods[settings->method].keeps == QD_KEEPS_AVERAGE;
}

#endif
