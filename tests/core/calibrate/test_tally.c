#include <stdlib.h>

#include "tests/core/calibrate/fixture.h"

TestSuite(tally, .init = open_context, .fini = close_context);

static void add(qd_tally *tally, size_t n, const float *x)
{
    MUST(qd_tally_add(&context, tally, (qd_piece){QD_F32, x, 0, n}, &err));
}

static void expect_counts(const qd_histogram *histogram, size_t n, const float *x)
{
    uint32_t *want = calloc(QD_BUCKETS, sizeof *want);
    cr_assert_not_null(want);
    size_t zeros = 0, left = 0;
    for (size_t i = 0; i < n; i++) {
        zeros += x[i] == 0;
        if (x[i] != 0 && isfinite(x[i]))
            left += want[qd_float_bits(x[i]) >> 15]++ == 0;
    }
    bool same = histogram->zeros == zeros && histogram->buckets == left;
    qd_bucket bucket = {0};
    for (qd_bytes rest = histogram->bytes; qd_bucket_read(&rest, &bucket); left--)
        same &= bucket.count == want[bucket.key];
    free(want);
    cr_assert(same && left == 0, "for %zu values", n);
}

Test(tally, one_serves_tensors_of_any_size_in_pieces_of_any_size)
{
    static float x[3000];
    static qd_tally tally;
    test_random random = {2};
    for (int round = 0; round < 60; round++) {
        const size_t n = random_below(&random, round % 2 ? QD_COUNT(x) : (size_t)2 * QD_TALLY_FEW);
        for (size_t i = 0; i < n; i++) {
            const float choices[] = {0, -0.0F, 1, INFINITY, qd_float_from_bits((uint32_t)random_bits(&random))};
            x[i] = choices[qd_min_size(random_below(&random, 12), 4)];
        }
        for (size_t done = 0, piece = 0; done < n; done += piece) {
            piece = 1 + random_below(&random, n - done);
            add(&tally, piece, x + done);
        }
        qd_histogram histogram;
        MUST(qd_tally_take(context.arena, &tally, &histogram, &err));
        expect_counts(&histogram, n, x);
    }
}

Test(tally, a_small_batch_needs_no_counters)
{
    static qd_tally tally;
    add(&tally, 64, (float[64]){1, 2, 3});
    cr_assert_null(tally.counters);
}

Test(tally, a_count_goes_past_32_bits)
{
    enum { RUN = 1000 };
    static float ones[RUN];
    static qd_tally tally;
    for (size_t i = 0; i < RUN; i++)
        ones[i] = 1;
    /* Each round stands for 2^31 - 2 values that went straight into the counter. */
    const uint64_t leap = INT32_MAX - 1, rounds = 3;
    add(&tally, RUN, ones);
    for (uint64_t round = 0; round < rounds; round++) {
        tally.counters[qd_key_of(1)] += (uint32_t)leap;
        tally.counted += leap;
        add(&tally, RUN, ones);
    }
    qd_histogram histogram;
    qd_bucket bucket = {0};
    MUST(qd_tally_take(context.arena, &tally, &histogram, &err));
    cr_assert(histogram.buckets == 1 && qd_bucket_read(&histogram.bytes, &bucket));
    cr_assert_eq(bucket.count, RUN + rounds * (leap + RUN));
}
