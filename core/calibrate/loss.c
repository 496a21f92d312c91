#include "core/calibrate/loss.h"

#include "core/schemes/scale.h"

enum { CHUNK = 512 };

/* Some buckets, each with its lower edge at 2 * i and its upper edge after it. */
typedef struct chunk {
    size_t buckets;
    double counts[CHUNK];
    float edges[2 * CHUNK];
    float rounded[2 * CHUNK];
} chunk;

typedef struct totals {
    double signal, noise, zeroed;
} totals;

/* Takes the next buckets from `bytes`. `bucket` is as for qd_bucket_read. */
static void read_chunk(const qd_summary *summary, qd_bytes *bytes, qd_bucket *bucket, chunk *out)
{
    const float min = summary->min[0], max = summary->max[0];
    size_t i = 0;
    for (; i < CHUNK && qd_bucket_read(bytes, bucket); i++) {
        const bool negative = bucket->key >= QD_KEY_SIGN;
        const float low = qd_key_edge(bucket->key + negative), high = qd_key_edge(bucket->key + !negative);
        out->edges[2 * i] = low < min ? min : low;
        out->edges[2 * i + 1] = high > max ? max : high;
        out->counts[i] = (double)bucket->count;
    }
    out->buckets = i;
}

/* The mean of x^2 for x from `a` to `b`. */
static double mean_square(double a, double b)
{
    return (a * a + a * b + b * b) * (1.0 / 3);
}

/* Rounding only each bucket's middle would be wrong wherever a bucket is about as wide as a step, as it is near the top
 * of an int8 range. So the squared error is integrated. `even_step` is the distance between integer codes. It is 0 for
 * a float dtype, whose codes are so far apart that a bucket's edges round to the same one or to neighbours. */
static void add_chunk(const chunk *part, double even_step, totals *out)
{
    totals sum = *out;
    for (size_t i = 0; i < part->buckets; i++) {
        const double low = part->edges[2 * i], high = part->edges[2 * i + 1];
        const double first = part->rounded[2 * i], last = part->rounded[2 * i + 1];
        const double below = low - first, above = high - last;
        double noise = mean_square(below, above);
        if (first != last) {
            /* From the first code to the last, the error has the mean square of whole steps. The two cubes correct
             * for the distance from each of those codes to the bucket's edge. */
            const double step = even_step > 0 ? even_step : last - first;
            const double between = (last - first) * step * step / 12;
            noise = (between + (above * above * above - below * below * below) / 3) / (high - low);
        }
        sum.signal += part->counts[i] * mean_square(low, high);
        sum.noise += part->counts[i] * noise;
        sum.zeroed += part->counts[i] * 0.5 * ((first == 0) + (last == 0));
    }
    *out = sum;
}

qd_status qd_estimate_loss(const qd_context *context, const qd_scheme *scheme, const qd_summary *summary,
                           const qd_chosen_range *range, qd_loss *out, qd_error *err)
{
    qd_scaling scaling;
    QD_TRY(qd_scaling_from_extremes(context->arena, scheme, 1, range->min.data, range->max.data, &scaling, err));
    const double even_step = qd_dtype_is_integer(scheme->dtype) ? scaling.scale[0] : 0;

    totals sum = {0};
    qd_bucket bucket = {0};
    qd_bytes bytes = summary->histogram.bytes;
    for (size_t done = 0; done < summary->histogram.buckets; done += CHUNK) {
        chunk part;
        read_chunk(summary, &bytes, &bucket, &part);
        const qd_patch run = qd_single_run(2 * part.buckets);
        if (!context->kernels->fake_quantize(&scaling.plan, &run, part.edges, part.rounded, NULL))
            return qd_fail(err, QD_NOT_FINITE, "scale", "times the largest code it overflows float32; clip the range");
        add_chunk(&part, even_step, &sum);
    }
    const uint64_t nonzero = summary->count - summary->histogram.zeros;
    *out = (qd_loss){qd_decibels(sum.signal, sum.noise), nonzero > 0 ? sum.zeroed / (double)nonzero : 0};
    return QD_OK;
}
