/* The threshold at which the scheme's own fake quantization has the least squared error. */
#include <math.h>

#include "core/calibrate/methods/methods.h"
#include "core/schemes/scale.h"

enum {
    CANDIDATES = 768,
    /* Each candidate threshold's bit pattern is this much lower than the one before. That gives 64 candidates for
     * each halving (an octave), over 12 octaves. */
    CANDIDATE_STEP = 1 << 17,
    /* Values this many octaves below the largest are left out, since every candidate rounds them to 0 at the same cost.
     * Candidates span 12 octaves, and the dtype with the widest range, float8_e5m2, spans 33 more. The last 2 are a
     * margin. */
    OCTAVES_THAT_COUNT = 12 + 35,
    CHUNK = 512,
};

/* The histogram as weighted values: each bucket's middle and its count, the largest magnitude first. */
typedef struct samples {
    size_t count;
    float *values;
    double *weights;
} samples;

static qd_status make_samples(qd_arena *arena, const qd_distribution *data, samples *out, qd_error *err)
{
    const size_t count = data->histogram->buckets;
    const qd_bucket *buckets = QD_TRY_NEW(qd_histogram_by_magnitude(arena, data->histogram, err));
    out->values = QD_TRY_NEW(qd_arena_alloc(arena, count, sizeof *out->values, err));
    out->weights = QD_TRY_NEW(qd_arena_alloc(arena, count, sizeof *out->weights, err));

    const double smallest = ldexp(qd_largest_magnitude(data), -OCTAVES_THAT_COUNT);
    for (out->count = 0; out->count < count; out->count++) {
        const qd_bucket bucket = buckets[out->count];
        if (fabsf(qd_key_middle(bucket.key)) < smallest)
            break;
        out->values[out->count] = fminf(fmaxf(qd_key_middle(bucket.key), data->min), data->max);
        out->weights[out->count] = (double)bucket.count;
    }
    return QD_OK;
}

static double squared_error(size_t n, const float *x, const float *y, const double *weights)
{
    /* With several partial sums, no addition waits for the one before. Their order is fixed, and so is the result. */
    enum { SUMS = 4 };
    double sums[SUMS] = {0};
    size_t i = 0;
    for (; i + SUMS <= n; i += SUMS) {
        for (size_t lane = 0; lane < SUMS; lane++) {
            const double error = (double)y[i + lane] - x[i + lane];
            sums[lane] += weights[i + lane] * error * error;
        }
    }
    for (; i < n; i++)
        sums[0] += weights[i] * ((double)y[i] - x[i]) * ((double)y[i] - x[i]);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

/* The squared error of one candidate. The summing stops once it has reached `bound`, so a result that high may be only
 * a part of the error. The largest values come first, so a threshold that clips too much is given up early. */
static double cost_of(const qd_kernels *kernels, const qd_plan *plan, const samples *sampled, double bound)
{
    float rounded[CHUNK];
    double cost = 0;
    for (size_t done = 0; done < sampled->count && cost < bound; done += CHUNK) {
        const qd_patch run = qd_single_run(qd_min_size(CHUNK, sampled->count - done));
        if (!kernels->fake_quantize(plan, &run, sampled->values + done, rounded, NULL))
            return INFINITY;
        cost += squared_error(run.length, sampled->values + done, rounded, sampled->weights + done);
    }
    return cost;
}

qd_status qd_mse_threshold(const qd_context *context, const qd_calibrator_settings *settings,
                           const qd_distribution *data, float *out, qd_error *err)
{
    samples sampled;
    QD_TRY(make_samples(context->arena, data, &sampled, err));

    *out = qd_largest_magnitude(data);
    const uint32_t largest = qd_float_bits(*out);
    double least = INFINITY;
    for (uint32_t drop = 0; drop < CANDIDATES * CANDIDATE_STEP && drop < largest; drop += CANDIDATE_STEP) {
        const float threshold = qd_float_from_bits(largest - drop);
        const float min = qd_clamp_magnitude(data->min, threshold);
        const float max = qd_clamp_magnitude(data->max, threshold);
        qd_scaling scaling;
        qd_error failure;
        const qd_status status =
            qd_scaling_from_extremes(context->arena, &settings->scheme, 1, &min, &max, &scaling, &failure);
        if (status == QD_NOT_FINITE) /* This candidate's scale overflows, but a lower one's may not. */
            continue;
        if (status != QD_OK) {
            *err = failure;
            return status;
        }
        const double cost = cost_of(context->kernels, &scaling.plan, &sampled, least);
        if (cost < least) {
            least = cost;
            *out = threshold;
        }
    }
    return QD_OK;
}
