#include "core/calibrate/histogram.h"

#include <inttypes.h>

qd_status qd_histogram_merge(qd_arena *arena, const qd_histogram *a, const qd_histogram *b, qd_histogram *out,
                             qd_error *err)
{
    /* The result fits in the two sizes together: merging only narrows the gaps between keys, and the varint of a sum
     * is no longer than those of its two terms. */
    uint8_t *room = qd_arena_alloc(arena, a->bytes.size + b->bytes.size, 1, err);
    if (!room)
        return qd_failure(err);

    qd_bucket_writer writer = {.start = room, .end = room};
    qd_bytes rest_a = a->bytes, rest_b = b->bytes;
    qd_bucket next_a = {0}, next_b = {0};
    bool more_a = qd_bucket_read(&rest_a, &next_a), more_b = qd_bucket_read(&rest_b, &next_b);
    while (more_a || more_b) {
        const bool take_a = more_a && (!more_b || next_a.key <= next_b.key);
        const bool take_b = more_b && (!more_a || next_b.key <= next_a.key);
        qd_bucket_write(&writer, take_a ? next_a.key : next_b.key,
                        (take_a ? next_a.count : 0) + (take_b ? next_b.count : 0));
        if (take_a)
            more_a = qd_bucket_read(&rest_a, &next_a);
        if (take_b)
            more_b = qd_bucket_read(&rest_b, &next_b);
    }
    *out = qd_written_histogram(&writer, a->zeros + b->zeros);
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
