/* The kernels that reduce many values to few. */
#include "core/kernels/scalar/scalar.h"

#include <math.h>

bool qd_scalar_all_finite(size_t n, const float *x)
{
    for (size_t i = 0; i < n; i++) {
        if (!isfinite(x[i]))
            return false;
    }
    return true;
}

/* Extends `min` and `max` to cover the finite values, and returns how many were not finite. */
static inline size_t extend(size_t n, const float *x, float *min, float *max)
{
    size_t skipped = 0;
    float least = *min, greatest = *max;
    for (size_t i = 0; i < n; i++) {
        if (isfinite(x[i])) {
            least = x[i] < least ? x[i] : least;
            greatest = x[i] > greatest ? x[i] : greatest;
        } else {
            skipped++;
        }
    }
    *min = least + 0.0F; /* Turns -0 into +0. */
    *max = greatest + 0.0F;
    return skipped;
}

size_t qd_scalar_range_skipping(const qd_patch *patch, const float *x, float *min, float *max)
{
    size_t skipped = 0;
    min += patch->group;
    max += patch->group;
    for (size_t row = 0; row < patch->rows; row++, x += patch->length) {
        if (patch->strided) {
            for (size_t column = 0; column < patch->length; column++)
                skipped += extend(1, x + column, min + column, max + column);
        } else {
            skipped += extend(patch->length, x, min + row, max + row);
        }
    }
    return skipped;
}

bool qd_scalar_range(const qd_patch *patch, const float *x, float *min, float *max)
{
    return qd_scalar_range_skipping(patch, x, min, max) == 0;
}

bool qd_scalar_magnitudes(size_t rows, size_t length, const float *x, float *amax)
{
    for (size_t row = 0; row < rows; row++) {
        float min = 0, max = 0;
        if (extend(length, x + row * length, &min, &max) > 0)
            return false;
        amax[row] = -min > max ? -min : max;
    }
    return true;
}

void qd_scalar_measure(size_t n, const float *x, const float *y, qd_report *report)
{
    double signal[QD_SUM_LANES] = {0}, noise[QD_SUM_LANES] = {0};
    for (size_t i = 0; i < n; i++) {
        const double value = x[i];
        const double error = fabs(value - y[i]);
        signal[i % QD_SUM_LANES] += value * value;
        noise[i % QD_SUM_LANES] += error * error;
        report->max_abs = error > report->max_abs ? error : report->max_abs;
    }
    for (size_t lane = 0; lane < QD_SUM_LANES; lane++) {
        report->signal += signal[lane];
        report->noise += noise[lane];
    }
}

size_t qd_scalar_count_buckets(size_t n, const float *x, uint32_t *counts)
{
    size_t zeros = 0;
    for (size_t i = 0; i < n; i++) {
        const uint32_t bits = qd_float_bits(x[i]);
        if (bits & QD_F32_MAGNITUDE)
            counts[bits >> QD_BUCKET_SHIFT]++;
        else
            zeros++;
    }
    return zeros;
}

static inline unsigned tier_of(float x)
{
    return qd_float_bits(fabsf(x)) >> QD_TIER_SHIFT;
}

uint32_t qd_scalar_tiers(size_t n, const float *x)
{
    uint32_t seen = 0;
    for (size_t i = 0; i < n; i++)
        seen |= (uint32_t)(x[i] != 0) << tier_of(x[i]);
    return seen;
}

void qd_scalar_tier_sums(const qd_patch *patch, const float *x, unsigned tier, double *sums)
{
    for (size_t i = 0; i < (patch->strided ? patch->length : patch->rows); i++)
        sums[i] = 0;
    for (size_t row = 0; row < patch->rows; row++, x += patch->length)
        for (size_t column = 0; column < patch->length; column++)
            sums[patch->strided ? column : row] += tier_of(x[column]) == tier ? x[column] : 0;
}
