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

#endif
