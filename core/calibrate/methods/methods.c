#include "core/calibrate/methods/methods.h"

#define METHODS(ROW)                                                                                                   \
    ROW(QD_CALIBRATE_MAX, "max", .keeps = QD_KEEPS_EXTREMES)                                                           \
    ROW(QD_CALIBRATE_MOVING_AVERAGE, "moving_average", .keeps = QD_KEEPS_AVERAGE)                                      \
    ROW(QD_CALIBRATE_PERCENTILE, "percentile", .keeps = QD_KEEPS_HISTOGRAM, .search = qd_percentile_threshold)         \
    ROW(QD_CALIBRATE_ENTROPY, "entropy", .keeps = QD_KEEPS_HISTOGRAM, .search = qd_entropy_threshold,                  \
        .needs_integer_codes = true)                                                                                   \
    ROW(QD_CALIBRATE_MSE, "mse", .keeps = QD_KEEPS_HISTOGRAM, .search = qd_mse_threshold)                              \
    ROW(QD_CALIBRATE_MOMENTS, "moments", .keeps = QD_KEEPS_MOMENTS)                                                    \
    ROW(QD_CALIBRATE_MEAN, "mean", .keeps = QD_KEEPS_SUMS)

#define TRAITS(method, name, ...) [method] = {__VA_ARGS__},
#define NAME(method, name, ...) [method] = (name),

const qd_method_traits qd_methods[] = {METHODS(TRAITS)};
const char *const qd_method_names[] = {METHODS(NAME) NULL};
const size_t qd_method_count = QD_COUNT(qd_methods);
