#include "core/calibrate/threshold.h"

#include <math.h>

qd_status qd_find_threshold(const qd_context *context, const qd_calibrator_settings *settings,
                            const qd_summary *summary, float *out, qd_error *err)
{
    *out = INFINITY;
    qd_threshold_search *search = qd_methods[settings->method].search;
    if (!search || qd_observed_amax(summary, 0) == 0)
        return QD_OK;
    qd_arena *scratch QD_SCOPED = QD_TRY_NEW(qd_arena_sibling(context->arena, err));
    const qd_distribution data = {&summary->histogram, summary->count, summary->min[0], summary->max[0]};
    return search(&(qd_context){context->kernels, scratch, NULL}, settings, &data, out, err);
}

qd_status qd_choose_range(const qd_context *context, const qd_calibrator_settings *settings, const qd_summary *summary,
                          qd_chosen_range *out, qd_error *err)
{
    float threshold = 0;
    QD_TRY(qd_find_threshold(context, settings, summary, &threshold, err));
    return qd_range_within(context->arena, summary, threshold, out, err);
}

qd_status qd_range_within(qd_arena *arena, const qd_summary *summary, float threshold, qd_chosen_range *out,
                          qd_error *err)
{
    const size_t groups = qd_summary_groups(summary);
    float *amax = QD_TRY_NEW(qd_arena_zeroed(arena, groups, 3 * sizeof *amax, err));
    float *min = amax + groups, *max = min + groups;
    for (size_t group = 0; group < groups; group++) {
        if (!qd_group_has_values(summary, group))
            continue;
        min[group] = qd_clamp_magnitude(summary->min[group], threshold);
        max[group] = qd_clamp_magnitude(summary->max[group], threshold);
        amax[group] = fmaxf(fabsf(min[group]), fabsf(max[group]));
        /* Rounding can leave a moving average's min above its max, which would be refused as a range. Quantizing
         * widens every range to include 0 anyway, and doing so here puts the two back in order. */
        if (min[group] > max[group]) {
            min[group] = fminf(min[group], 0);
            max[group] = fmaxf(max[group], 0);
        }
    }
    *out = (qd_chosen_range){
        .amax = {QD_F32, summary->channels, amax},
        .min = {QD_F32, summary->channels, min},
        .max = {QD_F32, summary->channels, max},
    };
    return QD_OK;
}
