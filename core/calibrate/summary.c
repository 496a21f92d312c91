#include "core/calibrate/summary.h"

#include <inttypes.h>
#include <math.h>

bool qd_group_has_values(const qd_summary *summary, size_t group)
{
    return summary->batches > 0 && isfinite(summary->min[group]);
}

float qd_observed_amax(const qd_summary *summary, size_t group)
{
    if (!qd_group_has_values(summary, group))
        return 0;
    return summary->peak ? summary->peak[group] : fmaxf(fabsf(summary->min[group]), fabsf(summary->max[group]));
}

float qd_group_mean(const qd_summary *summary, size_t group)
{
    return qd_exact_sum_mean(&summary->sums[group], summary->count / qd_summary_groups(summary));
}

qd_status qd_summary_means(qd_arena *arena, const qd_summary *summary, qd_tensor *out, qd_error *err)
{
    float *means = QD_TRY_NEW(qd_tensor_new(arena, QD_F32, &summary->channels, out, err));
    /* A sum from a state file may pass the extremes by a rounding error, which at the end of float32 would overflow. */
    for (size_t group = 0; group < qd_summary_groups(summary); group++)
        means[group] = fminf(fmaxf(qd_group_mean(summary, group), summary->min[group]), summary->max[group]);
    return QD_OK;
}

qd_status qd_summary_check_values(const qd_calibrator_settings *settings, const qd_summary *summary, const char *field,
                                  qd_error *err)
{
    if (summary->skipped > 0 && !settings->skip_non_finite)
        return qd_fail(err, QD_NOT_FINITE, field,
                       "%" PRIu64 " values are NaN or infinite; remove them, or calibrate with non_finite=skip",
                       summary->skipped);
    const size_t groups = qd_scheme_refuses_negatives(&settings->scheme) ? qd_summary_groups(summary) : 0;
    for (size_t group = 0; group < groups; group++)
        if (summary->min[group] < 0)
            return qd_fail(err, QD_UNUSABLE, field,
                           "the data holds a negative value, %g, which an unsigned scheme refuses; use a signed or an "
                           "asymmetric one",
                           (double)summary->min[group]);
    return QD_OK;
}

static qd_status check_mergeable(const qd_summary *earlier, const qd_summary *later, qd_error *err)
{
    if (earlier->batches == 0 || later->batches == 0)
        return QD_OK;
    if (!qd_shape_equal(&earlier->channels, &later->channels))
        return qd_fail(err, QD_CONFLICT, "axis",
                       "keeps channels of shape %s here, but %s in the earlier batches; send the same channels, or "
                       "reset the calibrator",
                       qd_shape_text(&later->channels).text, qd_shape_text(&earlier->channels).text);
    if (earlier->inputs > 0 && earlier->inputs != later->inputs)
        return qd_fail(err, QD_CONFLICT, "inputs",
                       "the rows have %zu here, but %zu in the earlier batches; use another calibrator for another "
                       "layer, or reset this one",
                       later->inputs, earlier->inputs);
    if (later->peak)
        return qd_fail(err, QD_CONFLICT, "method",
                       "a moving average depends on the order of its batches, so it merges only into an empty "
                       "calibrator; reset this one, or send the batches themselves");
    if ((earlier->batches + later->batches) > QD_MAX_COUNT || (earlier->count + later->count) > QD_MAX_COUNT ||
        (earlier->skipped + later->skipped) > QD_MAX_COUNT)
        return qd_fail(err, QD_CONFLICT, "count", "would overflow 2^53 - 1; reset the calibrator, or use another");
    return QD_OK;
}

static qd_status merge_groups(qd_arena *arena, const qd_calibrator_settings *settings, const qd_summary *earlier,
                              const qd_summary *later, qd_summary *merged, qd_error *err)
{
    const size_t groups = qd_summary_groups(merged);
    const bool averages = qd_keeps_average(settings);
    float *min = QD_TRY_NEW(qd_arena_alloc(arena, groups, (averages ? 3 : 2) * sizeof *min, err));
    float *max = min + groups, *peak = averages ? max + groups : NULL;

    /* A summary of no batches has no arrays, so the other one is read in its place. */
    const qd_summary *a = earlier->batches > 0 ? earlier : later, *b = later->batches > 0 ? later : earlier;
    const float weight = settings->averaging_constant;
    for (size_t group = 0; group < groups; group++) {
        min[group] = b->min[group] < a->min[group] ? b->min[group] : a->min[group];
        max[group] = b->max[group] > a->max[group] ? b->max[group] : a->max[group];
        if (!averages)
            continue;
        peak[group] = fmaxf(qd_observed_amax(earlier, group), qd_observed_amax(later, group));
        if (!qd_group_has_values(earlier, group) || !qd_group_has_values(later, group))
            continue;
        min[group] = a->min[group] + weight * (b->min[group] - a->min[group]);
        max[group] = a->max[group] + weight * (b->max[group] - a->max[group]);
        if (!isfinite(min[group]) || !isfinite(max[group]))
            return qd_fail(err, QD_NOT_FINITE, "method",
                           "the moving average overflows float32; send smaller values, or use method=max");
    }
    merged->min = min;
    merged->max = max;
    merged->peak = peak;
    return QD_OK;
}

static qd_status merge_sums(qd_arena *arena, const qd_summary *earlier, const qd_summary *later, qd_summary *merged,
                            qd_error *err)
{
    const size_t groups = qd_summary_groups(merged);
    qd_exact_sum *sums = QD_TRY_NEW(qd_arena_zeroed(arena, groups, sizeof *sums, err));
    for (size_t group = 0; group < groups; group++) {
        if (earlier->batches > 0)
            sums[group] = earlier->sums[group];
        if (later->batches > 0)
            qd_exact_sum_merge(&sums[group], &later->sums[group]);
    }
    merged->sums = sums;
    return QD_OK;
}

qd_status qd_summary_merge(qd_arena *arena, const qd_calibrator_settings *settings, const qd_summary *earlier,
                           const qd_summary *later, qd_summary *out, qd_error *err)
{
    QD_TRY(check_mergeable(earlier, later, err));
    const qd_summary *latest = later->batches > 0 ? later : earlier;
    qd_summary merged = {
        .batches = earlier->batches + later->batches,
        .count = earlier->count + later->count,
        .skipped = earlier->skipped + later->skipped,
        .rank = latest->rank,
        .channels = latest->channels,
        .inputs = qd_keeps_moments(settings) ? latest->inputs : 0,
    };
    if (merged.batches > 0)
        QD_TRY(merge_groups(arena, settings, earlier, later, &merged, err));
    if (merged.batches > 0 && qd_keeps_sums(settings))
        QD_TRY(merge_sums(arena, earlier, later, &merged, err));
    if (qd_keeps_histogram(settings))
        QD_TRY(qd_histogram_merge(arena, &earlier->histogram, &later->histogram, &merged.histogram, err));
    *out = merged;
    return QD_OK;
}
