/* A percentile of the magnitudes, interpolated as numpy does by default. Zeros and the largest magnitude are exact. Any
 * other value counts as its bucket's middle, or as the largest magnitude if that is less. */
#include <math.h>

#include "core/calibrate/methods/methods.h"

/* The magnitude at index `rank` if all were sorted, smallest first. `buckets` has the largest magnitude first. */
static double magnitude_at(const qd_distribution *data, const qd_bucket *buckets, uint64_t rank)
{
    const float largest = qd_largest_magnitude(data);
    if (rank >= data->count - 1)
        return largest;
    uint64_t smaller = data->count;
    for (size_t i = 0; i < data->histogram->buckets; i++) {
        smaller -= buckets[i].count;
        if (rank >= smaller)
            return fminf(largest, qd_key_middle(qd_key_magnitude(buckets[i].key)));
    }
    return 0;
}

qd_status qd_percentile_threshold(const qd_context *context, const qd_calibrator_settings *settings,
                                  const qd_distribution *data, float *out, qd_error *err)
{
    const qd_bucket *buckets = QD_TRY_NEW(qd_histogram_by_magnitude(context->arena, data->histogram, err));

    const double percentile = settings->percentile;
    const double position = (double)(data->count - 1) * percentile / 100, whole = floor(position);
    /* With a huge count, rounding in `position` could make the 100th percentile miss the largest value. */
    const uint64_t rank = percentile == 100 ? data->count - 1 : (uint64_t)whole;
    const double below = magnitude_at(data, buckets, rank), above = magnitude_at(data, buckets, rank + 1);
    *out = (float)(below + (position - whole) * (above - below));
    return QD_OK;
}
