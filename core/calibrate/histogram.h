/* A histogram whose buckets are the top 17 bits of a float32: the sign, the exponent and 8 bits of mantissa. Those
 * bits are the bucket's key. The buckets are the same for all data, so no range is needed in advance, and two
 * histograms merge exactly. */
#ifndef QD_CORE_CALIBRATE_HISTOGRAM_H
#define QD_CORE_CALIBRATE_HISTOGRAM_H

#include "core/calibrate/varint.h"
#include "core/convert.h"
#include "core/float_bits.h"
#include "core/kernels/kernels.h"

/* Values that are exactly 0 are counted in `zeros`, and in no bucket. `bytes` lists the occupied buckets by rising key.
 * Each is two varints: the difference from the key before, and the count. Memory, the store and the state file all use
 * this form. */
typedef struct qd_histogram {
    uint64_t zeros;
    size_t buckets;
    qd_bytes bytes;
} qd_histogram;

enum {
    QD_KEY_SIGN = QD_BUCKETS / 2, /* Set in the keys of negative values. */
    QD_KEYS_PER_OCTAVE = 1 << (23 - QD_BUCKET_SHIFT),
    QD_FINITE_KEYS = 255 * QD_KEYS_PER_OCTAVE, /* How many keys of each sign belong to finite values. */
};

static inline uint32_t qd_key_of(float value)
{
    return qd_float_bits(value) >> QD_BUCKET_SHIFT;
}

/* The key without its sign bit. */
static inline uint32_t qd_key_magnitude(uint32_t key)
{
    return key % QD_KEY_SIGN;
}

/* The bucket's edge that is nearer to zero. Its other edge is that of `key + 1`, which is infinite for the last. */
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

/* Reads the next bucket from the front of `bytes` into `bucket`, which must hold the one before, or zeros at the
 * start. Returns false at the end, or if the bytes are malformed. */
static inline bool qd_bucket_read(qd_bytes *bytes, qd_bucket *bucket)
{
    uint64_t gap = 0;
    if (!qd_varint_read(bytes, &gap) || gap >= QD_BUCKETS - bucket->key)
        return false;
    bucket->key += (uint32_t)gap;
    return qd_varint_read(bytes, &bucket->count);
}

/* Adds two histograms, whose counts must total less than 2^63. `out` may be either, and borrows from neither. */
qd_status qd_histogram_merge(qd_arena *arena, const qd_histogram *a, const qd_histogram *b, qd_histogram *out,
                             qd_error *err);

/* Takes `histogram->buckets` buckets from the front of `bytes`, which may come from a client, and points
 * `histogram->bytes` at them. QD_INVALID unless `count` values from `min` to `max` could have made this histogram. */
qd_status qd_histogram_read(qd_bytes *bytes, uint64_t count, float min, float max, qd_histogram *histogram,
                            qd_error *err);

/* Gives the buckets of both signs in one array, the largest magnitude first. NULL on failure. */
qd_bucket *qd_histogram_by_magnitude(qd_arena *arena, const qd_histogram *histogram, qd_error *err);

/* Up to this many values are kept in a list and sorted, which is quicker than scanning all the counters for them. */
enum { QD_TALLY_FEW = 256 };

/* Counts values into a histogram, for any number of tensors, one after the other. Start from a zeroed struct. */
typedef struct qd_tally {
    uint32_t *counters; /* One for each bucket. They are allocated when first needed. */
    uint64_t counted;   /* How many values have been counted in `counters`. */
    uint32_t few[QD_TALLY_FEW];
    size_t few_count;
    uint64_t zeros;
    qd_histogram spilled; /* What was moved out of `counters` before they could overflow. */
    qd_buffer room;
} qd_tally;

/* NaN and infinities are left out. The context's arena must be the same for every call on one tally. */
qd_status qd_tally_add(const qd_context *context, qd_tally *tally, qd_piece piece, qd_error *err);

/* Gives what has been counted, and leaves the tally empty. */
qd_status qd_tally_take(qd_arena *arena, qd_tally *tally, qd_histogram *out, qd_error *err);

#endif
