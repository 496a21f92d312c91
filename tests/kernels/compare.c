/* Holds every table that this CPU runs to the scalar one, bit for bit.
 *
 * Usage: compare_kernels [SEED [TABLE...]]. If tables are named, only they are compared, and each must run. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/kernels/cases.h"
#include "tests/kernels/products.h"

#ifndef CHECKED_ON
#define CHECKED_ON "this CPU"
#endif

enum {
    POISON = 0xa5,
    GUARD = 192,
    SHORT_LENGTHS = 131,
    CASES_PER_LENGTH = 24,
    HALF_ROW_CASES = 300,
    LONG_CASES = 150,
    LONGEST = 3000
};

/* A kernel's results go in `out`, which has room for this, and is poisoned. Its first bytes may be unaligned. */
static size_t room_for(const test_case *c)
{
    return (3 * c->n + 2 * c->groups) * sizeof(float) + sizeof(qd_report) + GUARD;
}

/* Each returns what the kernel did, or 1. After a 0, `out` is not compared. */
typedef uint64_t run_kernel(const qd_kernels *kernels, const test_case *c, void *out);

static uint64_t run_widen(const qd_kernels *kernels, const test_case *c, void *out)
{
    float *floats = out;
    uint64_t digest = 0;
    for (qd_element element = QD_F32; element < qd_element_count; element++) {
        kernels->widen(element, c->n, c->raw, floats);
        for (size_t at = 0; at < c->n; at++) {
            uint32_t bits = 0;
            floats[at] = isnan(floats[at]) ? NAN : floats[at]; /* Payloads are free. */
            memcpy(&bits, floats + at, sizeof bits);
            digest = (digest ^ digest >> 29 ^ bits) * 0x100000001b3U;
        }
    }
    return digest | 1;
}

static uint64_t run_all_finite(const qd_kernels *kernels, const test_case *c, void *out)
{
    (void)out;
    return kernels->all_finite(c->n, c->x);
}

/* Some groups are empty, and some have seen values. */
static void start_range(const test_case *c, float *min, float *max)
{
    for (size_t group = 0; group < c->groups; group++) {
        min[group] = group % 3 ? INFINITY : c->pass_low[group] + 0.0F;
        max[group] = group % 3 ? -INFINITY : c->pass_high[group];
    }
}

static uint64_t run_range(const qd_kernels *kernels, const test_case *c, void *out)
{
    float *min = out, *max = min + c->groups;
    start_range(c, min, max);
    return kernels->range(&c->patch, c->x, min, max);
}

static uint64_t run_range_skipping(const qd_kernels *kernels, const test_case *c, void *out)
{
    float *min = out, *max = min + c->groups;
    start_range(c, min, max);
    const size_t skipped = kernels->range_skipping(&c->patch, c->x, min, max);
    return 1 + skipped + kernels->range_skipping(&c->patch, c->raw, min, max);
}

static uint64_t run_magnitudes(const qd_kernels *kernels, const test_case *c, void *out)
{
    const size_t length = QD_HALF_ROW * (1 + c->n % 3);
    return kernels->magnitudes(c->n / length, length, c->x, out);
}

static uint64_t run_block_scales(const qd_kernels *kernels, const test_case *c, void *out)
{
    static const qd_dtype_kind dtypes[] = {QD_DTYPE_NVFP4, QD_DTYPE_MXFP4, QD_DTYPE_MXFP8, QD_DTYPE_FLOAT8_E4M3FN};
    if (c->n == 0 || !qd_kernels_scalar.all_finite(c->n, c->x))
        return 0;
    const uint32_t choice = *(const uint32_t *)c->raw;
    const qd_block_rule rule = {dtypes[choice % 4], (qd_convention)(QD_COMPRESSED_TENSORS + choice / 4 % 3),
                                (qd_scaling_mode)(choice / 12 % 2), (qd_element)(choice / 24 % 3), c->plan.step[0]};
    float *scale = out;
    for (size_t at = 0; at < c->n; at++)
        scale[at] = fabsf(c->x[at]);
    if (!kernels->block_scales(rule, c->n, scale))
        return 0;
    kernels->block_factors(rule, c->n, scale, scale + c->n);
    return 1;
}

static uint64_t run_quantize(const qd_kernels *kernels, const test_case *c, void *out)
{
    return kernels->quantize(&c->plan, &c->patch, c->x, out);
}

/* A table may have a shortcut for these plans, which the wild values of `x` would make it give up. */
static uint64_t run_symmetric(const qd_kernels *kernels, const test_case *c, void *out)
{
    const bool is_signed = c->n % 3 != 0;
    const qd_plan plan = {.factor = c->plan.factor,
                          .divide_by_factor = c->plan.divide_by_factor,
                          .prefetch = c->plan.prefetch,
                          .bypass_cache = c->plan.bypass_cache,
                          .codes = is_signed ? QD_I8 : QD_U8,
                          .low = is_signed ? -127 : 0,
                          .high = is_signed ? 127 : 255};
    return kernels->quantize(&plan, &c->patch, c->byte_ties, out);
}

static uint64_t run_dequantize(const qd_kernels *kernels, const test_case *c, void *out)
{
    return kernels->dequantize(&c->plan, &c->patch, c->raw, out);
}

static uint64_t run_dequantize_floats(const qd_kernels *kernels, const test_case *c, void *out)
{
    qd_plan plan = c->plan;
    plan.codes = QD_F32;
    return kernels->dequantize(&plan, &c->patch, c->x, out);
}

static uint64_t run_fake_quantize(const qd_kernels *kernels, const test_case *c, void *out)
{
    return kernels->fake_quantize(&c->plan, &c->patch, c->x, out, NULL);
}

static uint64_t run_clipped(const qd_kernels *kernels, const test_case *c, void *out)
{
    uint64_t clipped = 1;
    return kernels->fake_quantize(&c->plan, &c->patch, c->x, out, &clipped) ? clipped : 0;
}

static uint64_t run_gradient(const qd_kernels *kernels, const test_case *c, bool on_input, qd_sum_kind sums, float *out)
{
    qd_plan plan = c->plan;
    plan.pass_low = on_input ? c->pass_low : NULL;
    plan.pass_high = on_input ? c->pass_high : NULL;
    const qd_gradient_arrays arrays = {c->x, c->g, out, sums, out + c->n, out + 2 * c->n};
    const bool finite = kernels->gradient(&plan, &c->patch, &arrays);
    for (size_t at = c->n; at < 3 * c->n; at++)
        out[at] = isnan(out[at]) ? NAN : out[at];
    return finite;
}

static uint64_t run_straight_through(const qd_kernels *kernels, const test_case *c, void *out)
{
    return run_gradient(kernels, c, c->n % 2, QD_SUM_NOTHING, out);
}

static uint64_t run_learnable(const qd_kernels *kernels, const test_case *c, void *out)
{
    return run_gradient(kernels, c, false, QD_SUM_LEARNABLE, out);
}

static uint64_t run_outside(const qd_kernels *kernels, const test_case *c, void *out)
{
    return run_gradient(kernels, c, true, QD_SUM_OUTSIDE, out);
}

static uint64_t run_measure(const qd_kernels *kernels, const test_case *c, void *out)
{
    if (!qd_kernels_scalar.all_finite(c->n, c->x) || !qd_kernels_scalar.all_finite(c->n, c->g))
        return 0;
    qd_report report = {.signal = 1, .noise = 2, .max_abs = 3};
    kernels->measure(c->n, c->x, c->g, &report);
    memcpy(out, &report, sizeof report);
    return 1;
}

/* A plan for the kernels that search among scales, with QD_SHORT_ROW groups. */
static qd_plan search_plan(const test_case *c, float *factor, float *after)
{
    qd_plan plan = {.factor = factor, .after = after, .low = c->plan.low, .high = c->plan.high, .codes = c->plan.codes};
    plan.rounding = c->plan.rounding == QD_ROUND_TO_FORMAT ? QD_ROUND_TO_FORMAT : QD_ROUND_EVEN;
    for (size_t group = 0; group < QD_SHORT_ROW; group++) {
        factor[group] = (group % 2 ? -1.0F : 1.0F) / c->plan.factor[group % c->groups];
        after[group] = plan.rounding == QD_ROUND_EVEN ? (float)(group % 3) : 0;
    }
    return plan;
}

static uint64_t run_weighted_errors(const qd_kernels *kernels, const test_case *c, void *out)
{
    const size_t rows = c->n / QD_SHORT_ROW;
    if (rows == 0 || !qd_kernels_scalar.all_finite(c->n, c->x) || !qd_kernels_scalar.all_finite(c->n, c->g))
        return 0;
    float factor[QD_SHORT_ROW], after[QD_SHORT_ROW], *errors = out;
    const qd_plan plan = search_plan(c, factor, after);
    kernels->weighted_errors(&plan, rows, c->x, c->g, errors);
    for (size_t group = 0; group < QD_SHORT_ROW; group++)
        errors[group] = isnan(errors[group]) ? NAN : errors[group];
    return 1;
}

static uint64_t run_row_errors(const qd_kernels *kernels, const test_case *c, void *out)
{
    const uint32_t rows[] = {2, 0};
    const size_t length = c->n / 3 / QD_SHORT_ROW * QD_SHORT_ROW;
    if (length == 0 || !qd_kernels_scalar.all_finite(c->n, c->x))
        return 0;
    float factor[QD_SHORT_ROW], after[QD_SHORT_ROW], *errors = out;
    const qd_plan plan = search_plan(c, factor, after);
    kernels->row_errors(&plan, QD_COUNT(rows), rows, length, c->x, errors);
    for (size_t i = 0; i < QD_COUNT(rows); i++)
        errors[i] = isnan(errors[i]) ? NAN : errors[i];
    return 1;
}

static uint64_t run_pack(const qd_kernels *kernels, const test_case *c, void *out)
{
    kernels->pack(2, c->n, c->raw, out);
    kernels->pack(4, c->n, c->raw, (uint8_t *)out + 2 * c->n);
    return 1;
}

static uint64_t run_unpack(const qd_kernels *kernels, const test_case *c, void *out)
{
    for (size_t i = 0; i < 4; i++)
        kernels->unpack(i / 2 ? 4 : 2, i % 2, c->n, c->raw, (uint8_t *)out + 2 * i * c->n);
    return 1;
}

static uint64_t run_binarize(const qd_kernels *kernels, const test_case *c, void *out)
{
    return kernels->binarize(c->n, c->x, NULL, out);
}

static uint64_t run_binarize_above(const qd_kernels *kernels, const test_case *c, void *out)
{
    return kernels->binarize(c->n, c->x, c->g, out) && kernels->binarize(c->n, c->x, c->x, (uint8_t *)out + c->n);
}

static uint64_t run_tier_sums(const qd_kernels *kernels, const test_case *c, void *out)
{
    (void)out;
    static double sums[QD_MOST_TIER_TERMS];
    if (c->n > QD_MOST_TIER_TERMS || c->patch.length > QD_MOST_TIER_TERMS || !qd_kernels_scalar.all_finite(c->n, c->x))
        return 0;
    uint64_t digest = kernels->tiers(c->n, c->x);
    for (unsigned tier = 0; tier < 256 / QD_TIER_EXPONENTS; tier++) {
        kernels->tier_sums(&c->patch, c->x, tier, sums);
        for (size_t i = 0; i < (c->patch.strided ? c->patch.length : c->patch.rows); i++) {
            uint64_t bits = 0;
            memcpy(&bits, sums + i, sizeof bits);
            digest = (digest ^ digest >> 29 ^ bits) * 0x100000001b3U;
        }
    }
    return digest << 1 | 1;
}

/* Reads and empties the bucket of each value. A count anywhere else is one that is missing from these. */
static uint64_t run_count_buckets(const qd_kernels *kernels, const test_case *c, void *out)
{
    static uint32_t counts[QD_BUCKET_SLOTS];
    const size_t zeros = kernels->count_buckets(c->n, c->x, counts);
    for (size_t at = 0; at < c->n; at++) {
        uint32_t bits = 0;
        memcpy(&bits, c->x + at, sizeof bits);
        ((uint32_t *)out)[at] = counts[bits >> QD_BUCKET_SHIFT];
        counts[bits >> QD_BUCKET_SHIFT] = 0;
    }
    return 1 + zeros;
}

static const struct {
    const char *name;
    run_kernel *run;
} checks[] = {
    {"widen", run_widen},
    {"all_finite", run_all_finite},
    {"range", run_range},
    {"range_skipping", run_range_skipping},
    {"magnitudes", run_magnitudes},
    {"block_scales", run_block_scales},
    {"quantize", run_quantize},
    {"quantize, symmetric", run_symmetric},
    {"dequantize", run_dequantize},
    {"dequantize from floats", run_dequantize_floats},
    {"fake_quantize", run_fake_quantize},
    {"fake_quantize, counting", run_clipped},
    {"gradient", run_straight_through},
    {"gradient, learnable", run_learnable},
    {"gradient, outside", run_outside},
    {"measure", run_measure},
    {"weighted_errors", run_weighted_errors},
    {"row_errors", run_row_errors},
    {"pack", run_pack},
    {"unpack", run_unpack},
    {"binarize", run_binarize},
    {"binarize, with thresholds", run_binarize_above},
    {"tiers and tier_sums", run_tier_sums},
    {"count_buckets", run_count_buckets},
};

/* `compared` counts, for each check, the cases whose outputs were compared. */
static bool agrees(const qd_kernels *kernels, const test_case *c, test_random *random, size_t *compared)
{
    const size_t size = GUARD + room_for(c);
    uint8_t *expected = unaligned_room(c->arena, random, size, sizeof(float));
    uint8_t *actual = unaligned_room(c->arena, random, size, sizeof(float));
    for (size_t i = 0; i < QD_COUNT(checks); i++) {
        memset(expected, POISON, size);
        memset(actual, POISON, size);
        const uint64_t wanted = checks[i].run(&qd_kernels_scalar, c, expected + GUARD);
        const uint64_t got = checks[i].run(kernels, c, actual + GUARD);
        compared[i] += wanted != 0;
        if (got == wanted && (wanted == 0 || memcmp(expected, actual, size) == 0))
            continue;
        size_t at = 0;
        while (at < size && expected[at] == actual[at])
            at++;
        printf("%s: %s differs from scalar on %zu %s rows of %zu, with %s codes: it gave %" PRIu64 " for %" PRIu64
               ", and the outputs agree up to byte %td\n",
               kernels->name, checks[i].name, c->patch.rows, c->patch.strided ? "strided" : "contiguous",
               c->patch.length, qd_element_name(c->plan.codes), got, wanted, (ptrdiff_t)at - GUARD);
        return false;
    }
    return true;
}

static bool table_agrees(const qd_kernels *kernels, uint64_t seed)
{
    test_random random = {seed};
    const size_t short_cases = (size_t)SHORT_LENGTHS * CASES_PER_LENGTH,
                 cases = short_cases + LONG_CASES + HALF_ROW_CASES;
    size_t compared[QD_COUNT(checks)] = {0};
    for (size_t i = 0; i < cases; i++) {
        qd_error err;
        qd_arena *arena = qd_arena_new(NULL, &err);
        if (!arena)
            return false;
        const size_t length = i < short_cases                ? i / CASES_PER_LENGTH
                              : i < short_cases + LONG_CASES ? SHORT_LENGTHS + random_below(&random, LONGEST)
                                                             : QD_HALF_ROW;
        const test_case c = make_case(arena, &random, length);
        const bool same = agrees(kernels, &c, &random, compared);
        qd_arena_free(arena);
        if (!same)
            return false;
    }
    for (size_t i = 0; i < QD_COUNT(checks); i++) {
        if (compared[i] < cases / 3) {
            printf("%s: only %zu cases of %s were finite, which shows too little\n", kernels->name, compared[i],
                   checks[i].name);
            return false;
        }
    }
    const size_t products = compare_products(kernels, seed), grouped = compare_grouped_products(kernels, seed);
    if (products == 0 || grouped == 0)
        return false;
    printf("%s: equals scalar on " CHECKED_ON ", in %zu checks of %zu cases, %zu products and %zu in groups\n",
           kernels->name, QD_COUNT(checks), cases, products, grouped);
    return true;
}

static bool passes(const char *name, bool must_run, uint64_t seed)
{
    const qd_kernels *kernels = NULL;
    qd_error err;
    if (qd_kernels_find(name, &kernels, &err) == QD_OK)
        return table_agrees(kernels, seed);
    printf("%s: NOT RUN (%s)\n", name, err.detail);
    return !must_run;
}

int main(int argc, char **argv)
{
    const uint64_t seed = argc > 1 ? strtoull(argv[1], NULL, 10) : 1;
    printf("seed %" PRIu64 "\n", seed);
    bool passed = true;
    for (int i = 2; i < argc; i++)
        passed = passes(argv[i], true, seed) && passed;
    for (size_t i = 1; argc <= 2 && qd_kernels_known(i); i++)
        passed = passes(qd_kernels_known(i), false, seed) && passed;
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
