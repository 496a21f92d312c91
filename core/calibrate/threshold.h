/* From a summary to the range that its method chooses. docs/calibration.md defines each method. */
#ifndef QD_CORE_CALIBRATE_THRESHOLD_H
#define QD_CORE_CALIBRATE_THRESHOLD_H

#include "core/calibrate/summary.h"

/* Each is float32, in the shape of the channels, with 0 for one that has seen no value. */
typedef struct qd_chosen_range {
    qd_tensor amax;
    qd_tensor min, max; /* The summary's, clamped to -amax..amax. */
} qd_chosen_range;

/* `summary` has counted a value. `settings` need not be those that it was made with, but a method that reads a
 * histogram needs one. Only the result is left in the context's arena. */
qd_status qd_choose_range(const qd_context *context, const qd_calibrator_settings *settings, const qd_summary *summary,
                          qd_chosen_range *out, qd_error *err);

/* Its two steps. The threshold is infinite for a method that clips nothing. */
qd_status qd_find_threshold(const qd_context *context, const qd_calibrator_settings *settings,
                            const qd_summary *summary, float *out, qd_error *err);
qd_status qd_range_within(qd_arena *arena, const qd_summary *summary, float threshold, qd_chosen_range *out,
                          qd_error *err);

static inline qd_range qd_range_of(const qd_chosen_range *chosen)
{
    return (qd_range){.min = &chosen->min, .max = &chosen->max};
}

/* `value` within -limit..limit, and never -0. */
static inline float qd_clamp_magnitude(float value, float limit)
{
    return (value > limit ? limit : value < -limit ? -limit : value) + 0.0F;
}

/* The histogram methods, for a summary whose largest magnitude is above 0. They use the arena for scratch space. */
qd_status qd_percentile_threshold(qd_arena *arena, const qd_summary *summary, double percentile, float *out,
                                  qd_error *err);
qd_status qd_entropy_threshold(qd_arena *arena, const qd_summary *summary, const qd_scheme *scheme, float *out,
                               qd_error *err);
qd_status qd_mse_threshold(const qd_context *context, const qd_summary *summary, const qd_scheme *scheme, float *out,
                           qd_error *err);

#endif
