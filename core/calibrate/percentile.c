/* numpy's default percentile, of magnitudes, with each value standing at its bucket's middle. */
#include <math.h>

#include "core/calibrate/threshold.h"

/* The `rank`-th smallest magnitude, from 0. `buckets` are by falling magnitude. */
static double magnitude_at(const qd_summary *summary, const qd_bucket *buckets, uint64_t rank)
{
    const float largest = qd_observed_amax(summary, 0);
    if (rank >= summary->count - 1)
        return largest;
    uint64_t smaller = summary->count;
    for (size_t i = 0; i < summary->histogram.buckets; i++) {
        smaller -= buckets[i].count;
        if (rank >= smaller)
            return fminf(largest, qd_key_middle(qd_key_magnitude(buckets[i].key)));
    }
    return 0;
}

qd_status qd_percentile_threshold(qd_arena *arena, const qd_summary *summary, double percentile, float *out,
                                  qd_error *err)
{
    const qd_bucket *buckets = qd_histogram_by_magnitude(arena, &summary->histogram, err);
    if (!buckets)
        return qd_failure(err);

    const double position = (double)(summary->count - 1) * percentile / 100, whole = floor(position);
    /* For a huge count, rounding could leave 100 short of the last value. */
    const uint64_t rank = percentile == 100 ? summary->count - 1 : (uint64_t)whole;
    const double below = magnitude_at(summary, buckets, rank), above = magnitude_at(summary, buckets, rank + 1);
    *out = (float)(below + (position - whole) * (above - below));
    return QD_OK;
}
