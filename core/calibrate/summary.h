/* All that a calibrator remembers of its batches. Calibrating is reducing a batch to a summary, and merging that. */
#ifndef QD_CORE_CALIBRATE_SUMMARY_H
#define QD_CORE_CALIBRATE_SUMMARY_H

#include "core/calibrate/histogram.h"
#include "core/calibrate/settings.h"

/* Counts stay where a double, and so any reader of JSON, holds them exactly. */
#define QD_MAX_COUNT ((INT64_C(1) << 53) - 1)

/* All zeros is the summary of no batches. The arrays have one value for each group. */
typedef struct qd_summary {
    uint64_t batches;
    uint64_t count; /* Finite values, over all groups. */
    uint64_t skipped;
    size_t rank;       /* Of the latest batch. */
    qd_shape channels; /* The kept dimensions. */
    /* A group that has seen no value has +infinity and -infinity. Rounding can leave averages with min above max. */
    const float *min, *max;
    const float *peak;      /* If `min` and `max` are averages, the largest magnitudes. Else NULL. */
    qd_histogram histogram; /* Zeros, unless the method keeps one. */
} qd_summary;

static inline size_t qd_summary_groups(const qd_summary *summary)
{
    return summary->batches > 0 ? qd_shape_count(&summary->channels) : 0;
}

bool qd_group_has_values(const qd_summary *summary, size_t group);

/* The largest magnitude that the group has seen, or 0. */
float qd_observed_amax(const qd_summary *summary, size_t group);

/* QD_NOT_FINITE or QD_UNUSABLE if `summary` shows values that `settings` refuse. `field` may be NULL. */
qd_status qd_summary_check_values(const qd_calibrator_settings *settings, const qd_summary *summary, const char *field,
                                  qd_error *err);

/* The summary of `earlier`'s batches and then `later`'s. It borrows from neither, and `out` may be either.
 * QD_CONFLICT if the channels differ, or both are averages; so for a moving average `later` is one batch as reduced. */
qd_status qd_summary_merge(qd_arena *arena, const qd_calibrator_settings *settings, const qd_summary *earlier,
                           const qd_summary *later, qd_summary *out, qd_error *err);

#endif
