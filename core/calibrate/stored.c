/* The stored form of a calibrator. Numbers are varints, and floats are little-endian.
 *
 *     header  version, dtype kind, bits, convention, method, flags, axis count, each axis as 32 unsigned bits,
 *             percentile (float64), averaging constant (float32)
 *     state   batches; then, unless that is 0: count, skipped, rank, each kept dimension, min, max,
 *             for a moving average: peak; for a histogram: zeros, bucket count, the buckets;
 *             for moments: inputs; for means: the sums, as core/calibrate/sums.h lays them out
 *
 * Version 2 adds moments, whose matrix is in the record's blob (api/moments/blob.h). Version 3 adds means. Each
 * calibrator is written in the oldest version that holds it, so that a replica that has not been upgraded yet can read
 * as many as possible. */
#include "core/calibrate/stored.h"

#include "core/solver/triangle.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "floats are stored as they lie in memory");

enum { NEWEST_VERSION = 3 };

/* In the header, `leading_fields` follow the version, and `flag_fields` are the lowest bits of the flags. */
static const qd_format_field leading_fields[] = {QD_FORMAT_DTYPE_KIND, QD_FORMAT_BITS, QD_FORMAT_CONVENTION};
static const qd_format_field flag_fields[] = {QD_FORMAT_SYMMETRIC, QD_FORMAT_UNSIGNED, QD_FORMAT_NARROW_RANGE};
enum { SKIP_NON_FINITE = 8, TRACK_AMAX = 16, FROZEN = 32, KNOWN_FLAGS = 63 };

/* Enough for the header, or for the state without its arrays. */
enum { NUMBERS_SIZE = (10 + QD_MAX_RANK) * QD_VARINT_SIZE };

unsigned qd_calibrator_version(const qd_calibrator_settings *settings)
{
    if (qd_keeps_sums(settings))
        return 3;
    return qd_keeps_moments(settings) ? 2 : 1;
}

static uint8_t *write_raw(uint8_t *at, const void *data, size_t size)
{
    if (size > 0)
        memcpy(at, data, size);
    return at + size;
}

static uint8_t *write_header(uint8_t *at, const qd_stored_calibrator *calibrator)
{
    const qd_calibrator_settings *settings = &calibrator->settings;
    const qd_quant_format format = qd_format_of(&settings->scheme);
    const qd_encoded_format encoded = qd_format_encode(&format);
    const uint64_t *fields = encoded.fields;
    uint64_t flags = (settings->skip_non_finite ? SKIP_NON_FINITE : 0U) | (calibrator->track_amax ? TRACK_AMAX : 0U) |
                     (calibrator->frozen ? FROZEN : 0U);
    for (size_t bit = 0; bit < QD_COUNT(flag_fields); bit++)
        flags |= fields[flag_fields[bit]] << bit;

    at = qd_varint_write(at, qd_calibrator_version(settings));
    for (size_t i = 0; i < QD_COUNT(leading_fields); i++)
        at = qd_varint_write(at, fields[leading_fields[i]]);
    at = qd_varint_write(at, settings->method);
    at = qd_varint_write(at, flags);
    at = qd_varint_write(at, fields[QD_FORMAT_AXIS_COUNT]);
    for (size_t i = 0; i < fields[QD_FORMAT_AXIS_COUNT]; i++)
        at = qd_varint_write(at, (uint32_t)encoded.axes[i]);
    at = write_raw(at, &settings->percentile, sizeof settings->percentile);
    return write_raw(at, &settings->averaging_constant, sizeof settings->averaging_constant);
}

static uint8_t *write_state(uint8_t *at, const qd_calibrator_settings *settings, const qd_summary *summary)
{
    at = qd_varint_write(at, summary->batches);
    if (summary->batches == 0)
        return at;
    at = qd_varint_write(at, summary->count);
    at = qd_varint_write(at, summary->skipped);
    at = qd_varint_write(at, summary->rank);
    for (size_t i = 0; i < summary->channels.rank; i++)
        at = qd_varint_write(at, summary->channels.dims[i]);

    const size_t array_size = qd_summary_groups(summary) * sizeof(float);
    at = write_raw(at, summary->min, array_size);
    at = write_raw(at, summary->max, array_size);
    if (qd_keeps_average(settings))
        at = write_raw(at, summary->peak, array_size);
    if (qd_keeps_moments(settings))
        at = qd_varint_write(at, summary->inputs);
    if (qd_keeps_sums(settings))
        at = write_raw(at, summary->sums, qd_summary_groups(summary) * sizeof *summary->sums);
    if (!qd_keeps_histogram(settings))
        return at;
    at = qd_varint_write(at, summary->histogram.zeros);
    at = qd_varint_write(at, summary->histogram.buckets);
    return write_raw(at, summary->histogram.bytes.data, summary->histogram.bytes.size);
}

qd_status qd_calibrator_encode(qd_arena *arena, const qd_stored_calibrator *calibrator, qd_bytes *header,
                               qd_bytes *state, qd_error *err)
{
    const qd_summary *summary = &calibrator->summary;
    const size_t group_size = 3 * sizeof(float) + (summary->sums ? sizeof *summary->sums : 0);
    const size_t arrays_size = qd_summary_groups(summary) * group_size + summary->histogram.bytes.size;
    uint8_t *start = QD_TRY_NEW(qd_arena_alloc(arena, (size_t)2 * NUMBERS_SIZE + arrays_size, 1, err));
    uint8_t *middle = write_header(start, calibrator);
    *header = (qd_bytes){start, (size_t)(middle - start)};
    *state = (qd_bytes){middle, (size_t)(write_state(middle, &calibrator->settings, summary) - middle)};
    return QD_OK;
}

/* After one read has failed, `damaged` stays set and later reads give 0, so the caller can check once at the end. */
typedef struct reader {
    qd_bytes rest;
    bool damaged;
} reader;

static uint64_t read_number(reader *in, uint64_t most)
{
    uint64_t value = 0;
    in->damaged |= !qd_varint_read(&in->rest, &value) || value > most;
    return in->damaged ? 0 : value;
}

static void read_raw(reader *in, void *out, size_t size)
{
    in->damaged |= size > in->rest.size;
    if (in->damaged)
        return;
    memcpy(out, in->rest.data, size);
    in->rest = (qd_bytes){in->rest.data + size, in->rest.size - size};
}

static qd_status refuse_damaged(qd_error *err)
{
    return qd_fail(err, QD_INTERNAL, NULL, "a stored calibrator is damaged; delete it, or restore the store");
}

static qd_status refuse_newer(qd_error *err)
{
    return qd_fail(err, QD_CONFLICT, NULL, "was stored by a newer quantd; upgrade this one");
}

static qd_status read_header(reader *in, qd_stored_calibrator *out, qd_error *err)
{
    if (read_number(in, INT64_MAX) > NEWEST_VERSION)
        return refuse_newer(err);
    qd_encoded_format encoded = {0};
    for (size_t i = 0; i < QD_COUNT(leading_fields); i++)
        encoded.fields[leading_fields[i]] = read_number(in, INT64_MAX);
    const uint64_t method = read_number(in, INT64_MAX);
    const uint64_t flags = read_number(in, INT64_MAX);
    for (size_t bit = 0; bit < QD_COUNT(flag_fields); bit++)
        encoded.fields[flag_fields[bit]] = flags >> bit & 1;
    encoded.fields[QD_FORMAT_AXIS_COUNT] = read_number(in, QD_MAX_RANK);
    for (size_t i = 0; i < encoded.fields[QD_FORMAT_AXIS_COUNT]; i++)
        encoded.axes[i] = (int32_t)(uint32_t)read_number(in, UINT32_MAX);
    qd_calibrator_settings *settings = &out->settings;
    read_raw(in, &settings->percentile, sizeof settings->percentile);
    read_raw(in, &settings->averaging_constant, sizeof settings->averaging_constant);

    qd_quant_format format;
    const qd_status decoded = qd_format_decode(&encoded, &format);
    if (!in->damaged && (decoded == QD_CONFLICT || method >= qd_method_count || flags > KNOWN_FLAGS))
        return refuse_newer(err);
    if (in->damaged || decoded != QD_OK || in->rest.size > 0)
        return refuse_damaged(err);
    settings->scheme = format.scheme;
    settings->method = (qd_calibration_method)method;
    settings->skip_non_finite = flags & SKIP_NON_FINITE;
    out->track_amax = flags & TRACK_AMAX;
    out->frozen = flags & FROZEN;
    return qd_settings_check(settings, err) == QD_OK ? QD_OK : refuse_damaged(err);
}

static qd_status read_summary(qd_arena *arena, reader *in, const qd_calibrator_settings *settings, qd_summary *out,
                              qd_error *err)
{
    out->count = read_number(in, QD_MAX_COUNT);
    out->skipped = read_number(in, QD_MAX_COUNT);
    out->rank = (size_t)read_number(in, QD_MAX_RANK);
    out->channels.rank = settings->scheme.axis_count;
    size_t groups = 1;
    for (size_t i = 0; i < out->channels.rank && groups > 0; i++) {
        out->channels.dims[i] = (size_t)read_number(in, in->rest.size / groups);
        groups *= out->channels.dims[i];
    }
    if (in->damaged || groups == 0)
        return refuse_damaged(err);

    const size_t array_count = qd_keeps_average(settings) ? 3 : 2;
    float *arrays = QD_TRY_NEW(qd_arena_alloc(arena, groups, array_count * sizeof *arrays, err));
    read_raw(in, arrays, groups * array_count * sizeof *arrays);
    out->min = arrays;
    out->max = arrays + groups;
    out->peak = qd_keeps_average(settings) ? arrays + 2 * groups : NULL;
    if (qd_keeps_moments(settings)) {
        out->inputs = (size_t)read_number(in, QD_MAX_INPUTS);
        in->damaged |= out->inputs == 0;
    }
    if (qd_keeps_sums(settings)) {
        qd_exact_sum *sums = QD_TRY_NEW(qd_arena_alloc(arena, groups, sizeof *sums, err));
        read_raw(in, sums, groups * sizeof *sums);
        in->damaged |= out->count % groups != 0;
        out->sums = sums;
    }
    if (!qd_keeps_histogram(settings))
        return QD_OK;

    out->histogram.zeros = read_number(in, out->count);
    out->histogram.buckets = (size_t)read_number(in, QD_BUCKETS);
    if (in->damaged || qd_histogram_read(&in->rest, out->count, *out->min, *out->max, &out->histogram, err) != QD_OK)
        return refuse_damaged(err);
    return QD_OK;
}

qd_status qd_calibrator_decode(qd_arena *arena, qd_bytes header, const qd_bytes *state, qd_stored_calibrator *out,
                               qd_error *err)
{
    *out = (qd_stored_calibrator){0};
    QD_TRY(read_header(&(reader){.rest = header}, out, err));
    if (!state)
        return QD_OK;
    reader in = {.rest = *state};
    out->summary.batches = read_number(&in, QD_MAX_COUNT);
    if (out->summary.batches > 0)
        QD_TRY(read_summary(arena, &in, &out->settings, &out->summary, err));
    return in.damaged || in.rest.size > 0 ? refuse_damaged(err) : QD_OK;
}
