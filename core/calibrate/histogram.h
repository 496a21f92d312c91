/* A histogram over floats' own bits: it needs no range up front, and two of them merge exactly. */
#ifndef QD_CORE_CALIBRATE_HISTOGRAM_H
#define QD_CORE_CALIBRATE_HISTOGRAM_H

#include "core/calibrate/varint.h"
#include "core/float_bits.h"
#include "core/kernels/kernels.h"

/* Memory, the store and the state file all hold the occupied buckets in one form: by rising key, each as two varints,
 * the gap from the key before and the count. */
typedef struct qd_histogram {
    uint64_t zeros;
    size_t buckets;
    qd_bytes bytes;
} qd_histogram;

enum {
    QD_KEY_SIGN = QD_BUCKETS / 2, /* Set in the keys of negative values. */
    QD_KEYS_PER_OCTAVE = 1 << (23 - QD_BUCKET_SHIFT),
    QD_FINITE_KEYS = 255 * QD_KEYS_PER_OCTAVE, /* Of one sign. */
};

static inline uint32_t qd_key_of(float value)
{
    return qd_float_bits(value) >> QD_BUCKET_SHIFT;
}

/* The key that the same magnitudes have when positive. */
static inline uint32_t qd_key_magnitude(uint32_t key)
{
    return key % QD_KEY_SIGN;
}

/* A bucket's edge nearer to zero. The other is that of `key + 1`, which for the last bucket is infinite. */
static inline float qd_key_edge(uint32_t key)
{
    return qd_float_from_bits(key << QD_BUCKET_SHIFT);
}

static inline float qd_key_middle(uint32_t key)
{
    return qd_float_from_bits(key << QD_BUCKET_SHIFT | 1U << (QD_BUCKET_SHIFT - 1));
}

typedef struct qd_bucket {
    uint32_t key;
    uint64_t count;
} qd_bucket;

/* Takes the bucket that follows `bucket`, which starts as zeros, from the front of `bytes`. False if there is none, or
 * the bytes are malformed. */
static inline bool qd_bucket_read(qd_bytes *bytes, qd_bucket *bucket)
{
    uint64_t gap = 0;
    if (!qd_varint_read(bytes, &gap) || gap >= QD_BUCKETS - bucket->key)
        return false;
    bucket->key += (uint32_t)gap;
    return qd_varint_read(bytes, &bucket->count);
}

/* Makes a histogram in room that the caller has sized. Start from `{.start = room, .end = room}`. */
typedef struct qd_bucket_writer {
    uint8_t *start, *end;
    uint32_t last_key;
    size_t buckets;
} qd_bucket_writer;

static inline void qd_bucket_write(qd_bucket_writer *writer, uint32_t key, uint64_t count)
{
    writer->end = qd_varint_write(qd_varint_write(writer->end, key - writer->last_key), count);
    writer->last_key = key;
    writer->buckets++;
}

static inline qd_histogram qd_written_histogram(const qd_bucket_writer *writer, uint64_t zeros)
{
    return (qd_histogram){zeros, writer->buckets, {writer->start, (size_t)(writer->end - writer->start)}};
}

/* The two together count fewer than 2^63 values. `out` may be either, and borrows from neither. */
qd_status qd_histogram_merge(qd_arena *arena, const qd_histogram *a, const qd_histogram *b, qd_histogram *out,
                             qd_error *err);

/* Sets `histogram->bytes` to its `buckets` buckets, taken from the front of `bytes`, which need not be trusted.
 * QD_INVALID unless `count` values from `min` to `max` could have made it. */
qd_status qd_histogram_read(qd_bytes *bytes, uint64_t count, float min, float max, qd_histogram *histogram,
                            qd_error *err);

/* The buckets by falling magnitude, whatever their sign, or NULL. */
qd_bucket *qd_histogram_by_magnitude(qd_arena *arena, const qd_histogram *histogram, qd_error *err);

#endif
