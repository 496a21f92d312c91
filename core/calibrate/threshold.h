/* From a summary to the range that its method chooses. docs/calibration.md defines each method. */
#ifndef QD_CORE_CALIBRATE_THRESHOLD_H
#define QD_CORE_CALIBRATE_THRESHOLD_H

#include "core/calibrate/summary.h"

/* Each tensor is float32, in the shape of the channels. A channel that has seen no value has 0. */
typedef struct qd_chosen_range {
    qd_tensor amax;
    qd_tensor min, max; /* The summary's extremes, clamped to the range from -amax to amax. */
} qd_chosen_range;

/* Chooses the range for a summary that has counted at least one value. `settings` may name another method than the
 * summary was made with, but one that reads a histogram needs the summary to have one. Only the result is left in
 * the context's arena. */
qd_status qd_choose_range(const qd_context *context, const qd_calibrator_settings *settings, const qd_summary *summary,
                          qd_chosen_range *out, qd_error *err);

/* The two steps of qd_choose_range, for a caller that caches the threshold. The threshold is the magnitude at which
 * values are clipped. It is infinite if the method clips nothing, or if all values are 0. */
qd_status qd_find_threshold(const qd_context *context, const qd_calibrator_settings *settings,
                            const qd_summary *summary, float *out, qd_error *err);
qd_status qd_range_within(qd_arena *arena, const qd_summary *summary, float threshold, qd_chosen_range *out,
                          qd_error *err);

static inline qd_range qd_range_of(const qd_chosen_range *chosen)
{
    return (qd_range){.min = &chosen->min, .max = &chosen->max};
}

#endif
