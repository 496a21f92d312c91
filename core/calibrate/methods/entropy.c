/* TensorRT's method: the threshold at which clipping and rounding lose the least, as a Kullback-Leibler divergence. */
#include <math.h>

#include "core/calibrate/methods/methods.h"
#include "core/schemes/scheme.h"

enum { BINS = 2048, FEWEST_KEPT = 128 };

/* Costs this close count as equal. They come from differences of running sums, and rounding in those sums should not
 * decide between candidates that really tie. */
#define SAME_COST 1e-12

typedef struct bins {
    double count[BINS];
    /* Running sums, in which entry i covers the bins before i. They are of the counts, of count * ln(count), and of
     * the number of occupied bins. */
    double mass[BINS + 1];
    double mass_log[BINS + 1];
    uint16_t occupied[BINS + 1];
    /* A level is a run of bins that round to one code. Neighbouring thresholds have mostly the same levels, so a
     * level's loss is remembered by its first bin, along with its end. A threshold's levels have at most two widths,
     * which differ by 1, so odd and even widths get a table each. */
    double known_loss[2][BINS];
    uint16_t known_end[2][BINS];
} bins;

/* Converts the histogram to BINS equal bins from 0 to `largest`, sharing each bucket among the bins that it overlaps.
 * The first bin's count is then replaced by the second's, so that a spike near 0 has no say. */
static void fill_bins(const qd_histogram *histogram, double largest, double *count)
{
    qd_bucket bucket = {0};
    for (qd_bytes rest = histogram->bytes; qd_bucket_read(&rest, &bucket);) {
        const uint32_t key = qd_key_magnitude(bucket.key);
        const double low = (double)qd_key_edge(key) * BINS / largest;
        const double high = fmin((double)qd_key_edge(key + 1) * BINS / largest, BINS);
        if (low >= high) {
            count[BINS - 1] += (double)bucket.count;
            continue;
        }
        for (size_t bin = (size_t)low; (double)bin < high; bin++)
            count[bin] += (double)bucket.count * (fmin(high, (double)bin + 1) - fmax(low, (double)bin)) / (high - low);
    }
    count[0] = count[1];
}

static double times_log(double x)
{
    return x > 0 ? x * log(x) : 0;
}

static void sum_bins(bins *b)
{
    for (size_t i = 0; i < BINS; i++) {
        b->mass[i + 1] = b->mass[i] + b->count[i];
        b->mass_log[i + 1] = b->mass_log[i] + times_log(b->count[i]);
        b->occupied[i + 1] = (uint16_t)(b->occupied[i] + (b->count[i] > 0));
    }
}

/* What is lost when the bins from `first` to `end - 1` round to one code, which gives each occupied bin their mean
 * count: the sum of count * ln(count / mean). */
static double level_loss(const bins *b, size_t first, size_t end)
{
    const int occupied = b->occupied[end] - b->occupied[first];
    const double mass = b->mass[end] - b->mass[first];
    return occupied > 1 && mass > 0 ? b->mass_log[end] - b->mass_log[first] - mass * log(mass / occupied) : 0;
}

static double known_level_loss(bins *b, size_t first, size_t end)
{
    const size_t parity = (end - first) % 2;
    if (b->known_end[parity][first] != end) {
        b->known_end[parity][first] = (uint16_t)end;
        b->known_loss[parity][first] = level_loss(b, first, end);
    }
    return b->known_loss[parity][first];
}

/* The divergence for one threshold: the first `kept` bins are shared among 2^bits codes, and the rest are clipped.
 * The last kept bin must be occupied. */
static double divergence(bins *b, size_t kept, int bits)
{
    const size_t levels = (size_t)1 << bits;
    const double total = b->mass[BINS], last = b->count[kept - 1], tail = total - b->mass[kept];
    double loss = 0, last_mean = last;
    /* Rounding loses something only if there are fewer levels than bins, so that some bins share a code. */
    if (levels < kept) {
        size_t first = 0, end = 0;
        for (size_t level = 1; level <= levels; level++) {
            first = end;
            end = (level * kept + levels - 1) >> bits;
            loss += known_level_loss(b, first, end);
        }
        last_mean = fmax(b->mass[end] - b->mass[first], last) / (b->occupied[end] - b->occupied[first]);
    }
    /* As in TensorRT, the clipped values are added to the last bin of the reference distribution but not of the
     * quantized one. The return statement then scales both distributions to sum to 1. */
    loss += (last + tail) * log((last + tail) / last_mean) - last * log(last / last_mean);
    return loss / total + log(b->mass[kept] / total);
}

qd_status qd_entropy_threshold(const qd_context *context, const qd_calibrator_settings *settings,
                               const qd_distribution *data, float *out, qd_error *err)
{
    const qd_scheme *scheme = &settings->scheme;
    bins *b = QD_TRY_NEW(qd_arena_zeroed(context->arena, 1, sizeof *b, err));
    const double largest = qd_largest_magnitude(data);
    fill_bins(data->histogram, largest, b->count);
    sum_bins(b);

    const bool one_sided = qd_scheme_refuses_negatives(scheme) || (!scheme->symmetric && data->min >= 0);
    const int bits = scheme->dtype.bits - !one_sided;
    size_t best = BINS;
    double least = INFINITY;
    /* The search stops before it would clip over half of the values. For data far from zero such a threshold can
     * have the least divergence, but it is never a useful one. */
    for (size_t kept = BINS; kept >= FEWEST_KEPT && b->mass[BINS] - b->mass[kept] <= b->mass[BINS] / 2; kept--) {
        const double cost = b->count[kept - 1] > 0 ? divergence(b, kept, bits) : INFINITY;
        if (cost < least - SAME_COST) {
            least = cost;
            best = kept;
        }
    }
    *out = (float)(largest * (double)best / BINS);
    return QD_OK;
}
