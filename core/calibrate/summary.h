/* A summary is all that a calibrator remembers of its batches. Each batch is reduced to a summary of its own, which
 * is then merged into the calibrator's. */
#ifndef QD_CORE_CALIBRATE_SUMMARY_H
#define QD_CORE_CALIBRATE_SUMMARY_H

#include "core/calibrate/histogram.h"
#include "core/calibrate/settings.h"
#include "core/calibrate/sums.h"

/* No count may exceed this, the largest up to which a double, and so any reader of JSON, holds every integer. */
#define QD_MAX_COUNT ((INT64_C(1) << 53) - 1)

/* A zeroed struct is the summary of no batches. The arrays have one value for each group. */
typedef struct qd_summary {
    uint64_t batches;
    uint64_t count; /* Finite values, over all groups. */
    uint64_t skipped;
    size_t rank;       /* The rank of the latest batch. */
    qd_shape channels; /* The lengths of the dimensions that the scheme's axes name. */
    /* A group that has seen no value has a min of +infinity and a max of -infinity. With moving averages, rounding
     * can leave min slightly above max. */
    const float *min, *max;
    const float *peak;        /* For a moving average, each group's largest magnitude ever. Otherwise NULL. */
    qd_histogram histogram;   /* Empty unless the method keeps a histogram. */
    size_t inputs;            /* If the method keeps moments, the length of the batches' rows. Otherwise 0. */
    const qd_exact_sum *sums; /* If the method keeps sums, that of each group's values. Otherwise NULL. */
} qd_summary;

static inline size_t qd_summary_groups(const qd_summary *summary)
{
    return summary->batches > 0 ? qd_shape_count(&summary->channels) : 0;
}

/* How many rows the moments have seen. */
static inline uint64_t qd_summary_rows(const qd_summary *summary)
{
    return summary->inputs > 0 ? summary->count / summary->inputs : 0;
}

bool qd_group_has_values(const qd_summary *summary, size_t group);

/* The largest magnitude that the group has seen, or 0. */
float qd_observed_amax(const qd_summary *summary, size_t group);

/* The group's mean. The summary has sums, and has counted a value. */
float qd_group_mean(const qd_summary *summary, size_t group);

/* The same for all groups, in the shape of the channels. */
qd_status qd_summary_means(qd_arena *arena, const qd_summary *summary, qd_tensor *out, qd_error *err);

/* QD_NOT_FINITE or QD_UNUSABLE if `summary` shows values that `settings` refuse. `field` may be NULL. */
qd_status qd_summary_check_values(const qd_calibrator_settings *settings, const qd_summary *summary, const char *field,
                                  qd_error *err);

/* Makes the summary of `earlier`'s batches followed by `later`'s. It borrows from neither, and `out` may be either.
 * QD_CONFLICT if their channels or `inputs` differ, if a count would pass QD_MAX_COUNT, or if both hold moving
 * averages: an average can only take in the plain extremes of one more batch. QD_NOT_FINITE if an average overflows. */
qd_status qd_summary_merge(qd_arena *arena, const qd_calibrator_settings *settings, const qd_summary *earlier,
                           const qd_summary *later, qd_summary *out, qd_error *err);

#endif
