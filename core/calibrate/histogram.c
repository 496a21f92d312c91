#include "core/calibrate/histogram.h"

#include <inttypes.h>
#include <stdlib.h>

/* Makes a histogram in room that the caller has sized. Start from `{.start = room, .end = room}`. */
typedef struct bucket_writer {
    uint8_t *start, *end;
    uint32_t last_key;
    size_t buckets;
} bucket_writer;

static void write_bucket(bucket_writer *writer, uint32_t key, uint64_t count)
{
    writer->end = qd_varint_write(qd_varint_write(writer->end, key - writer->last_key), count);
    writer->last_key = key;
    writer->buckets++;
}

static qd_histogram written_histogram(const bucket_writer *writer, uint64_t zeros)
{
    return (qd_histogram){zeros, writer->buckets, {writer->start, (size_t)(writer->end - writer->start)}};
}

qd_status qd_histogram_merge(qd_arena *arena, const qd_histogram *a, const qd_histogram *b, qd_histogram *out,
                             qd_error *err)
{
    /* The result fits in the two sizes together: merging only narrows the gaps between keys, and the varint of a sum
     * is no longer than those of its two terms. */
    uint8_t *room = QD_TRY_NEW(qd_arena_alloc(arena, a->bytes.size + b->bytes.size, 1, err));

    bucket_writer writer = {.start = room, .end = room};
    qd_bytes rest_a = a->bytes, rest_b = b->bytes;
    qd_bucket next_a = {0}, next_b = {0};
    bool more_a = qd_bucket_read(&rest_a, &next_a), more_b = qd_bucket_read(&rest_b, &next_b);
    while (more_a || more_b) {
        const bool take_a = more_a && (!more_b || next_a.key <= next_b.key);
        const bool take_b = more_b && (!more_a || next_b.key <= next_a.key);
        write_bucket(&writer, take_a ? next_a.key : next_b.key,
                     (take_a ? next_a.count : 0) + (take_b ? next_b.count : 0));
        if (take_a)
            more_a = qd_bucket_read(&rest_a, &next_a);
        if (take_b)
            more_b = qd_bucket_read(&rest_b, &next_b);
    }
    *out = written_histogram(&writer, a->zeros + b->zeros);
    return QD_OK;
}

/* A number that sorts buckets in the order of their values: negative for negative values, and never 0, which stands
 * for the value 0. */
static int32_t place_of_key(uint32_t key)
{
    const int32_t distance = (int32_t)qd_key_magnitude(key) + 1;
    return key >= QD_KEY_SIGN ? -distance : distance;
}

static int32_t place_of_value(float value)
{
    return value == 0 ? 0 : place_of_key(qd_key_of(value));
}

qd_status qd_histogram_read(qd_bytes *bytes, uint64_t count, float min, float max, qd_histogram *histogram,
                            qd_error *err)
{
    const qd_bytes start = *bytes;
    int32_t lowest = histogram->zeros > 0 ? 0 : INT32_MAX, highest = histogram->zeros > 0 ? 0 : INT32_MIN;
    uint64_t total = histogram->zeros;
    qd_bucket bucket = {0};
    for (size_t i = 0; i < histogram->buckets && total <= count; i++) {
        const uint32_t key_before = bucket.key;
        if (!qd_bucket_read(bytes, &bucket) || bucket.count == 0 || (i > 0 && bucket.key == key_before))
            return qd_fail(err, QD_INVALID, "histogram",
                           "bucket %zu of %zu is missing or malformed; write rising keys below 2^17 and counts above "
                           "0, as the shortest varints",
                           i, histogram->buckets);
        if (qd_key_magnitude(bucket.key) >= QD_FINITE_KEYS)
            return qd_fail(err, QD_INVALID, "histogram",
                           "key %" PRIu32 " is that of a NaN or an infinity; count those as skipped", bucket.key);
        const int32_t place = place_of_key(bucket.key);
        lowest = place < lowest ? place : lowest;
        highest = place > highest ? place : highest;
        total += bucket.count;
    }
    if (total != count)
        return qd_fail(err, QD_INVALID, "histogram",
                       "zeros and the buckets hold %s values than count, %" PRIu64 "; count each finite value once",
                       total > count ? "more" : "fewer", count);
    if (count > 0 && (lowest != place_of_value(min) || highest != place_of_value(max)))
        return qd_fail(err, QD_INVALID, "histogram",
                       "its outermost buckets are not those of min (%g) and max (%g); make all from the same values",
                       (double)min, (double)max);
    histogram->bytes = (qd_bytes){start.data, start.size - bytes->size};
    return QD_OK;
}

qd_bucket *qd_histogram_by_magnitude(qd_arena *arena, const qd_histogram *histogram, qd_error *err)
{
    const size_t count = histogram->buckets;
    qd_bucket *sorted = qd_arena_alloc(arena, count, sizeof *sorted, err);
    if (!sorted)
        return NULL;

    /* The positive buckets and the negative ones are each in order of rising magnitude already. So the two lists are
     * merged, filling the array from its end. */
    qd_bytes positives = histogram->bytes, negatives = histogram->bytes;
    qd_bucket positive = {0}, negative = {0};
    bool more_positive = qd_bucket_read(&positives, &positive) && positive.key < QD_KEY_SIGN;
    bool more_negative = qd_bucket_read(&negatives, &negative);
    while (more_negative && negative.key < QD_KEY_SIGN)
        more_negative = qd_bucket_read(&negatives, &negative);
    for (size_t place = count; place-- > 0;) {
        if (more_positive && (!more_negative || positive.key <= qd_key_magnitude(negative.key))) {
            sorted[place] = positive;
            more_positive = qd_bucket_read(&positives, &positive) && positive.key < QD_KEY_SIGN;
        } else {
            sorted[place] = negative;
            more_negative = qd_bucket_read(&negatives, &negative);
        }
    }
    return sorted;
}

/* Counting values. */

enum {
    BUCKET_BYTES = 3 + 5, /* The most bytes that a bucket takes: the varints of a key and of a 32-bit count. */
    SPILL_AT = INT32_MAX,
    /* The most values that the kernel counts at once, so that no counter passes 2^32 before the check against
     * SPILL_AT. */
    LONGEST_RUN = 1 << 24,
};

static void write_if_finite(bucket_writer *writer, uint32_t key, uint64_t count)
{
    if (qd_key_magnitude(key) < QD_FINITE_KEYS)
        write_bucket(writer, key, count);
}

static int compare_keys(const void *a, const void *b)
{
    const uint32_t first = *(const uint32_t *)a, second = *(const uint32_t *)b;
    return (first > second) - (first < second);
}

static void drain_few(qd_tally *tally, bucket_writer *writer)
{
    qsort(tally->few, tally->few_count, sizeof tally->few[0], compare_keys);
    for (size_t first = 0, end = 0; first < tally->few_count; first = end) {
        while (end < tally->few_count && tally->few[end] == tally->few[first])
            end++;
        write_if_finite(writer, tally->few[first], end - first);
    }
}

static void drain_counters(qd_tally *tally, bucket_writer *writer)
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
    bucket_writer writer = {.start = tally->room.data, .end = tally->room.data};
    if (tally->counted > 0)
        drain_counters(tally, &writer);
    else
        drain_few(tally, &writer);

    const qd_histogram drained = written_histogram(&writer, tally->zeros), spilled = tally->spilled;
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
        tally->counters = QD_TRY_NEW(qd_arena_zeroed(context->arena, QD_BUCKET_SLOTS, sizeof *tally->counters, err));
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
