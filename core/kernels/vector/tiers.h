/* The vector kernels that sum floats exactly, one tier of exponents at a time. */
#ifndef QD_CORE_KERNELS_VECTOR_TIERS_H
#define QD_CORE_KERNELS_VECTOR_TIERS_H

#include "core/kernels/vector/common.h"

/* A double for each lane of `floats`. It fills two registers, so no function takes or returns one by value. */
typedef double lane_sums __attribute__((vector_size(LANES * 8)));

INLINE ints tier_of(floats v)
{
    return (ints)magnitude_of(v) >> QD_TIER_SHIFT;
}

INLINE void add_tier(lane_sums *sums, const float *x, unsigned tier)
{
    const floats v = load(x);
    *sums += __builtin_convertvector(keep(tier_of(v) == (int32_t)tier, v), lane_sums);
}

static uint32_t tiers(size_t n, const float *x)
{
    if (n < LANES)
        return qd_scalar_tiers(n, x);
    ints seen = {0};
    for (size_t next = 0; next < n; next += LANES) {
        const floats v = load(x + step_start(next, LANES, n));
        seen |= ((v != 0) & 1) << tier_of(v);
    }
    int32_t all = 0;
    for (size_t lane = 0; lane < LANES; lane++)
        all |= seen[lane];
    return (uint32_t)all;
}

static void tier_sums_of_columns(const qd_patch *patch, const float *x, unsigned tier, double *sums)
{
    for (size_t next = 0; next < patch->length; next += LANES) {
        const size_t at = step_start(next, LANES, patch->length);
        lane_sums columns = {0};
        for (size_t row = 0; row < patch->rows; row++)
            add_tier(&columns, x + row * patch->length + at, tier);
        memcpy(sums + at, &columns, sizeof columns);
    }
}

static double tier_sum_of_row(size_t length, const float *x, unsigned tier)
{
    lane_sums lanes = {0};
    size_t at = 0;
    for (; at + LANES <= length; at += LANES)
        add_tier(&lanes, x + at, tier);
    const qd_patch rest = qd_single_run(length - at);
    double sum = 0;
    qd_scalar_tier_sums(&rest, x + at, tier, &sum);
    for (size_t lane = 0; lane < LANES; lane++)
        sum += lanes[lane];
    return sum;
}

static void tier_sums(const qd_patch *patch, const float *x, unsigned tier, double *sums)
{
    if (patch->length < LANES)
        qd_scalar_tier_sums(patch, x, tier, sums);
    else if (patch->strided)
        tier_sums_of_columns(patch, x, tier, sums);
    else
        for (size_t row = 0; row < patch->rows; row++)
            sums[row] = tier_sum_of_row(patch->length, x + row * patch->length, tier);
}

#endif
