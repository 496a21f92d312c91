/* The vector kernels that reduce many values to a few: finiteness, ranges, error sums and histogram counts. */
#ifndef QD_CORE_KERNELS_VECTOR_REDUCE_H
#define QD_CORE_KERNELS_VECTOR_REDUCE_H

#include "core/kernels/unrolled.h"
#include "core/kernels/vector/common.h"

static bool all_finite(size_t n, const float *x)
{
    if (n < BLOCK)
        return qd_scalar_all_finite(n, x);
    ints alarm = {0};
    for (size_t next = 0; next < n; next += BLOCK) {
        floats v[VECTORS];
        load_block(x + step_start(next, BLOCK, n), v);
        watch(&alarm, v);
    }
    return is_silent(alarm);
}

typedef struct span {
    floats low, high;
} span;

INLINE span empty_span(void)
{
    return (span){broadcast(INFINITY), broadcast(-INFINITY)};
}

/* Adding +0 turns -0 into +0, so the result does not depend on which of the two zeros was seen first. */
INLINE void merge_into_group(span range, float *min, float *max)
{
    float least = 0, greatest = 0;
    fold_range(range.low, range.high, &least, &greatest);
    *min = (least < *min ? least : *min) + 0.0F;
    *max = (greatest > *max ? greatest : *max) + 0.0F;
}

INLINE void merge_into_columns(span range, float *min, float *max)
{
    store(min, lesser(range.low, load(min)) + 0.0F);
    store(max, greater(range.high, load(max)) + 0.0F);
}

/* Ranges are found in this many runs of memory at once, which is faster than reading the runs one after another. */
enum { RUNS = 4 };

INLINE void extend_by_runs(const float *const starts[RUNS], size_t at, span ranges[RUNS], ints *alarm)
{
    floats product = broadcast(0);
    UNROLLED (i, RUNS) {
        const floats v = load(starts[i] + at);
        product *= v;
        ranges[i] = (span){lesser(ranges[i].low, v), greater(ranges[i].high, v)};
    }
    *alarm |= (ints)product;
}

/* Finds the range of each run. All runs have `length` elements, which must be at least LANES. */
INLINE void span_runs(const float *const starts[RUNS], size_t length, span ranges[RUNS], ints *alarm)
{
    UNROLLED (i, RUNS)
        ranges[i] = empty_span();
    for (size_t at = 0; at + LANES < length; at += LANES)
        extend_by_runs(starts, at, ranges, alarm);
    extend_by_runs(starts, length - LANES, ranges, alarm);
}

/* Finds each row's range. The rows are divided into four quarters, and one row from each is read at once. Each of the
 * up to three rows left over is itself read as four runs. */
static bool range_of_rows(size_t rows, size_t length, const float *x, float *min, float *max)
{
    ints alarm = {0};
    const float *starts[RUNS];
    span ranges[RUNS];
    const size_t apart = rows / RUNS;
    for (size_t row = 0; row < apart; row++) {
        UNROLLED (i, RUNS)
            starts[i] = x + (row + i * apart) * length;
        span_runs(starts, length, ranges, &alarm);
        UNROLLED (i, RUNS)
            merge_into_group(ranges[i], min + row + i * apart, max + row + i * apart);
    }
    const size_t quarter = qd_divide_up(length, (size_t)RUNS * LANES) * LANES;
    for (size_t row = apart * RUNS; row < rows; row++) {
        UNROLLED (i, RUNS)
            starts[i] = x + row * length + step_start(i * quarter, quarter, length);
        span_runs(starts, quarter, ranges, &alarm);
        span whole = empty_span();
        UNROLLED (i, RUNS)
            whole = (span){lesser(whole.low, ranges[i].low), greater(whole.high, ranges[i].high)};
        merge_into_group(whole, min + row, max + row);
    }
    return is_silent(alarm);
}

/* Finds each column's range. A step takes one vector from each of RUNS rows, so that `min` and `max` are loaded and
 * stored once for all of those rows. */
static bool range_of_columns(size_t rows, size_t length, const float *x, float *min, float *max)
{
    ints alarm = {0};
    const size_t apart = qd_divide_up(rows, RUNS);
    for (size_t row = 0; row < apart; row++) {
        const float *starts[RUNS];
        UNROLLED (i, RUNS)
            starts[i] = x + qd_min_size(row + i * apart, rows - 1) * length;
        for (size_t next = 0; next < length; next += LANES) {
            const size_t at = step_start(next, LANES, length);
            span range = {load(min + at), load(max + at)};
            floats product = broadcast(0);
            UNROLLED (i, RUNS) {
                const floats v = load(starts[i] + at);
                product *= v;
                range = (span){lesser(v, range.low), greater(v, range.high)};
            }
            alarm |= (ints)product;
            store(min + at, range.low + 0.0F);
            store(max + at, range.high + 0.0F);
        }
    }
    return is_silent(alarm);
}

static bool range(const qd_patch *patch, const float *x, float *min, float *max)
{
    if (patch->length < LANES)
        return NARROWER_TABLE.range(patch, x, min, max);
    if (patch->strided)
        return range_of_columns(patch->rows, patch->length, x, min + patch->group, max + patch->group);
    return range_of_rows(patch->rows, patch->length, x, min + patch->group, max + patch->group);
}

static size_t range_skipping(const qd_patch *patch, const float *x, float *min, float *max)
{
    const size_t length = patch->length;
    if (length < LANES)
        return NARROWER_TABLE.range_skipping(patch, x, min, max);
    min += patch->group;
    max += patch->group;
    size_t skipped = 0;
    for (size_t row = 0; row < patch->rows; row++, x += length) {
        span range = empty_span();
        for (size_t next = 0; next < length; next += LANES) {
            const size_t at = step_start(next, LANES, length);
            const ints bits = (ints)load(x + at);
            const ints skips = (bits & QD_F32_EXPONENT) == QD_F32_EXPONENT;
            skipped += (size_t)__builtin_popcount(mask_bits(skips) >> (next - at));
            const floats v = (floats)(bits | skips); /* A skipped lane becomes NaN, which lesser and greater ignore. */
            if (patch->strided)
                merge_into_columns((span){v, v}, min + at, max + at);
            else
                range = (span){lesser(v, range.low), greater(v, range.high)};
        }
        if (!patch->strided)
            merge_into_group(range, min + row, max + row);
    }
    return skipped;
}

/* Folds LANES rows at a time into one vector, which has a lane for each. A magnitude's bits are in the order of its
 * value, with infinity and NaN above the rest, so comparing them as integers also finds those two. */
INLINE bool magnitudes_loop(size_t rows, size_t length, const float *x, float *amax)
{
    ints largest = {0};
    for (size_t next = 0; next < rows; next += LANES) {
        const size_t first = step_start(next, LANES, rows);
        ints folded[LANES];
        UNROLLED (row, LANES) {
            folded[row] = (ints){0};
            for (size_t at = 0; at < length; at += QD_HALF_ROW) {
                const float *from = x + (first + row) * length + at;
                prefetch_after_line(from);
                UNROLLED (i, QD_HALF_ROW / LANES)
                    folded[row] = greater_ints(folded[row], (ints)magnitude_of(load(from + i * LANES)));
            }
        }
        /* Each pair of vectors is folded into one, in turn. The last fold leaves the rows' results in order. */
        UNROLLED (i, LANES - 1)
            folded[i] = greater_of_pairs(folded[2 * i % LANES], folded[(2 * i + 1) % LANES]);
        largest = greater_ints(largest, folded[LANES - 2]);
        store(amax + first, (floats)folded[LANES - 2]);
    }
    return mask_bits(largest >= QD_F32_EXPONENT) == 0;
}

static bool magnitudes(size_t rows, size_t length, const float *x, float *amax)
{
    if (rows < LANES)
        return qd_scalar_magnitudes(rows, length, x, amax);
    /* The lengths of the block-scaled dtypes get copies of the loop in which they are constants. */
    if (length == QD_HALF_ROW)
        return magnitudes_loop(rows, QD_HALF_ROW, x, amax);
    if (length == QD_SHORT_ROW)
        return magnitudes_loop(rows, QD_SHORT_ROW, x, amax);
    return magnitudes_loop(rows, length, x, amax);
}

enum { DOUBLE_LANES = LANES / 2, SUM_VECTORS = QD_SUM_LANES / DOUBLE_LANES };

typedef struct losses {
    doubles signal[SUM_VECTORS], noise[SUM_VECTORS], max_abs;
} losses;

INLINE void add_losses(losses *sums, const float *x, const float *y)
{
#pragma GCC unroll 8
    for (size_t i = 0; i < SUM_VECTORS; i++) {
        const doubles value = load_as_doubles(x + i * DOUBLE_LANES);
        const doubles error = value - load_as_doubles(y + i * DOUBLE_LANES);
        sums->signal[i] += value * value;
        sums->noise[i] += error * error;
        sums->max_abs = greater_doubles(greater_doubles(error, -error), sums->max_abs);
    }
}

static void measure(size_t n, const float *x, const float *y, qd_report *report)
{
    losses sums = {0};
    size_t at = 0;
    for (; at + QD_SUM_LANES <= n; at += QD_SUM_LANES)
        add_losses(&sums, x + at, y + at);
    if (at < n) {
        float last_x[QD_SUM_LANES] = {0}, last_y[QD_SUM_LANES] = {0};
        memcpy(last_x, x + at, (n - at) * sizeof(float));
        memcpy(last_y, y + at, (n - at) * sizeof(float));
        add_losses(&sums, last_x, last_y);
    }
#pragma GCC unroll 16
    for (size_t lane = 0; lane < QD_SUM_LANES; lane++) {
        report->signal += sums.signal[lane / DOUBLE_LANES][lane % DOUBLE_LANES];
        report->noise += sums.noise[lane / DOUBLE_LANES][lane % DOUBLE_LANES];
    }
    UNROLLED (lane, DOUBLE_LANES)
        report->max_abs = sums.max_abs[lane] > report->max_abs ? sums.max_abs[lane] : report->max_abs;
}

/* Finds the index of the counter for each value of a block, and counts the zeros. After a ReLU half the values are
 * zero. A branch to skip them would often be mispredicted, and with one counter for them each increment would wait for
 * the one before. So a zero increments a scratch counter, a different one for each position in the block. */
INLINE void find_slots(const float *block, const uint32_t spare_slots[BLOCK], uint32_t slots[BLOCK], uints *zeros)
{
    prefetch_after(block);
    EACH (i) {
        const uints bits = (uints)load(block + i * LANES);
        const ints is_zero = bits << 1 == 0;
        *zeros -= (uints)is_zero;
        store(slots + i * LANES, choose(is_zero, load(spare_slots + i * LANES), (floats)(bits >> QD_BUCKET_SHIFT)));
    }
}

INLINE void count_slots(const uint32_t slots[BLOCK], uint32_t *counts)
{
    /* This barrier makes gcc read the indices from memory. Otherwise it may extract them from vector registers, or keep
     * a copy of each counter, and both are slower. */
    __asm__ volatile("" : : "r"(slots) : "memory");
#pragma GCC unroll 32
    for (size_t i = 0; i < BLOCK; i++)
        counts[slots[i]]++;
}

/* A block's counters are incremented only after the next block's indices have been computed, so that no increment has
 * to wait for its index. */
static size_t count_buckets(size_t n, const float *x, uint32_t *counts)
{
    const size_t blocks = n / BLOCK;
    size_t total = qd_scalar_count_buckets(n % BLOCK, x + blocks * BLOCK, counts);
    if (blocks == 0)
        return total;
    uint32_t spare_slots[BLOCK];
    for (uint32_t i = 0; i < BLOCK; i++)
        spare_slots[i] = QD_BUCKETS + i;

    _Alignas(CACHE_LINE) uint32_t slots[2][BLOCK];
    uints zeros = {0};
    find_slots(x, spare_slots, slots[0], &zeros);
    for (size_t block = 1; block < blocks; block++) {
        find_slots(x + block * BLOCK, spare_slots, slots[block % 2], &zeros);
        count_slots(slots[(block - 1) % 2], counts);
    }
    count_slots(slots[(blocks - 1) % 2], counts);
    for (size_t lane = 0; lane < LANES; lane++)
        total += zeros[lane];
    return total;
}

#endif
