#include "core/calibrate/tally.h"

#include <stdlib.h>

enum {
    BUCKET_BYTES = 3 + 5, /* The most bytes that a bucket takes: the varints of a key and of a 32-bit count. */
    SPILL_AT = INT32_MAX,
    /* The most values that the kernel counts at once, so that no counter passes 2^32 before the check against
     * SPILL_AT. */
    LONGEST_RUN = 1 << 24,
};

static void write_if_finite(qd_bucket_writer *writer, uint32_t key, uint64_t count)
{
    if (qd_key_magnitude(key) < QD_FINITE_KEYS)
        qd_bucket_write(writer, key, count);
}

static int compare_keys(const void *a, const void *b)
{
    const uint32_t first = *(const uint32_t *)a, second = *(const uint32_t *)b;
    return (first > second) - (first < second);
}

static void drain_few(qd_tally *tally, qd_bucket_writer *writer)
{
    qsort(tally->few, tally->few_count, sizeof tally->few[0], compare_keys);
    for (size_t first = 0, end = 0; first < tally->few_count; first = end) {
        while (end < tally->few_count && tally->few[end] == tally->few[first])
            end++;
        write_if_finite(writer, tally->few[first], end - first);
    }
}

static void drain_counters(qd_tally *tally, qd_bucket_writer *writer)
{
    static const uint32_t empty_octave[QD_KEYS_PER_OCTAVE];
    uint32_t *counters = tally->counters;
    for (size_t i = 0; i < tally->few_count; i++)
        counters[tally->few[i]]++;
    for (uint32_t octave = 0; octave < QD_BUCKETS; octave += QD_KEYS_PER_OCTAVE) {
        if (memcmp(counters + octave, empty_octave, sizeof empty_octave) == 0)
            continue;
        for (uint32_t key = octave; key < octave + QD_KEYS_PER_OCTAVE; key++)
            if (counters[key] > 0)
                write_if_finite(writer, key, counters[key]);
        memset(counters + octave, 0, sizeof empty_octave);
    }
}

qd_status qd_tally_take(qd_arena *arena, qd_tally *tally, qd_histogram *out, qd_error *err)
{
    const uint64_t values = tally->counted + tally->few_count;
    tally->room.arena = arena;
    QD_TRY(qd_buffer_reserve(&tally->room, (values < QD_BUCKETS ? (size_t)values : QD_BUCKETS) * BUCKET_BYTES, err));
    qd_bucket_writer writer = {.start = tally->room.data, .end = tally->room.data};
    if (tally->counted > 0)
        drain_counters(tally, &writer);
    else
        drain_few(tally, &writer);

    const qd_histogram drained = qd_written_histogram(&writer, tally->zeros), spilled = tally->spilled;
    tally->counted = tally->few_count = tally->zeros = 0;
    tally->spilled = (qd_histogram){0};
    return qd_histogram_merge(arena, &spilled, &drained, out, err);
}

static qd_status add_floats(const qd_context *context, qd_tally *tally, size_t n, const float *x, qd_error *err)
{
    if (n <= QD_TALLY_FEW - tally->few_count) {
        for (size_t i = 0; i < n; i++) {
            if (x[i] == 0)
                tally->zeros++;
            else
                tally->few[tally->few_count++] = qd_key_of(x[i]);
        }
        return QD_OK;
    }
    if (!tally->counters)
        tally->counters = qd_arena_zeroed(context->arena, QD_BUCKET_SLOTS, sizeof *tally->counters, err);
    if (!tally->counters)
        return qd_failure(err);
    tally->zeros += context->kernels->count_buckets(n, x, tally->counters);
    tally->counted += n;
    return tally->counted < SPILL_AT ? QD_OK : qd_tally_take(context->arena, tally, &tally->spilled, err);
}

qd_status qd_tally_add(const qd_context *context, qd_tally *tally, qd_piece piece, qd_error *err)
{
    const size_t run = piece.element == QD_F32 ? LONGEST_RUN : QD_TILE;
    float widened[QD_TILE];
    for (size_t done = 0; done < piece.count; done += run) {
        const size_t n = qd_min_size(run, piece.count - done);
        const float *x = qd_floats_at(context->kernels, piece.element, piece.data, done, n, widened);
        QD_TRY(add_floats(context, tally, n, x, err));
    }
    return QD_OK;
}
