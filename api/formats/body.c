/* Bytes go through gzip, if there is any, and then through these stages: the start is sniffed; a binary header is
 * gathered and read; and the rest is held, or streamed to the sink. */
#include "api/formats/body.h"

#include <inttypes.h>
#include <string.h>

#include "api/formats/binary/npy.h"
#include "api/formats/binary/safetensors.h"
#include "api/formats/copy.h"
#include "api/formats/csv/csv.h"
#include "api/formats/gzip.h"
#include "api/formats/json/json_read.h"
#include "api/formats/json/json_scan.h"
#include "api/formats/sniff.h"
#include "api/formats/text/number_text.h"
#include "api/formats/text/text.h"

enum { SHOWN_FROM_BYTES = 512 << 10 };

typedef enum stage { STAGE_SNIFF, STAGE_HEADER, STAGE_HOLD, STAGE_STREAM } stage;

struct qd_body_reader {
    qd_arena *arena;
    qd_body_options options;
    qd_body_sink sink, onlooker; /* What `options` points to, since the caller's need not last. */
    qd_gzip *gzip;
    uint64_t compressed_size; /* So far. */

    /* The rest is of the file, after any gzip. */
    stage stage;
    uint8_t start[QD_SNIFF_SIZE];
    uint64_t size; /* So far. */
    qd_container container;
    qd_buffer held;
    size_t header_size; /* 0 unless it is .npy or safetensors. */
    qd_binary_file file;
    qd_element_stream stream; /* Has no sink until one has begun. */
};

static qd_status check_limit(const qd_body_reader *reader, bool streamed, uint64_t size, qd_error *err)
{
    const uint64_t limit = streamed ? reader->options.limits.max_stream : reader->options.limits.max_body;
    if (size <= limit)
        return QD_OK;
    const bool could_stream = reader->options.sink && !streamed;
    return qd_fail(err, QD_TOO_LARGE, "body", "%s the limit of %" PRIu64 " bytes; send %s, or raise %s",
                   reader->gzip ? "inflates to more than" : "is larger than", limit,
                   could_stream ? "safetensors or a C-order .npy file, which are streamed" : "less at a time",
                   streamed ? "--max-stream" : "--max-body");
}

/* For bytes whose format is not known: the larger limit that might apply. */
static qd_status check_either_limit(const qd_body_reader *reader, uint64_t size, qd_error *err)
{
    const qd_body_options *options = &reader->options;
    return check_limit(reader, options->sink && options->limits.max_stream >= options->limits.max_body, size, err);
}

qd_status qd_body_reader_new(const qd_context *context, const qd_body_options *options, qd_body_reader **out,
                             qd_error *err)
{
    qd_body_reader *reader = qd_arena_alloc(context->arena, 1, sizeof *reader, err);
    if (!reader)
        return qd_failure(err);
    *reader = (qd_body_reader){.arena = context->arena, .options = *options, .held.arena = context->arena};
    if (options->sink)
        reader->options.sink = memcpy(&reader->sink, options->sink, sizeof reader->sink);
    if (options->onlooker)
        reader->options.onlooker = memcpy(&reader->onlooker, options->onlooker, sizeof reader->onlooker);
    *out = reader;
    return options->declared_size < 0 ? QD_OK : check_either_limit(reader, (uint64_t)options->declared_size, err);
}

static bool knows_size(const qd_body_reader *reader)
{
    return !reader->gzip && reader->options.declared_size >= 0;
}

/* Once it is known that the body is to be held. Only Content-Length is believed: else the buffer grows as it fills. */
static qd_status reserve_whole(qd_body_reader *reader, qd_error *err)
{
    if (!knows_size(reader))
        return QD_OK;
    const size_t size = (size_t)reader->options.declared_size;
    QD_TRY(check_limit(reader, false, size, err));
    return qd_buffer_reserve(&reader->held, size - qd_min_size(size, reader->held.size), err);
}

static qd_body binary_body(const qd_body_reader *reader)
{
    return (qd_body){reader->container == QD_CONTAINER_NPY ? QD_FORMAT_NPY : QD_FORMAT_SAFETENSORS,
                     reader->file.entries};
}

static qd_status begin_stream(qd_body_reader *reader, const qd_body_sink *sink, qd_error *err)
{
    reader->stream = (qd_element_stream){.arena = reader->arena, .file = &reader->file, .sink = sink};
    const qd_body described = binary_body(reader);
    const qd_body *body = qd_arena_copy(reader->arena, &described, 1, sizeof described, err);
    return body ? sink->begin(sink->state, body, err) : qd_failure(err);
}

static qd_status end_header(qd_body_reader *reader, qd_error *err)
{
    const qd_bytes header = qd_buffer_bytes(&reader->held);
    qd_binary_file *file = &reader->file;
    QD_TRY(reader->container == QD_CONTAINER_NPY ? qd_npy_read_header(reader->arena, header, "body", file, err)
                                                 : qd_safetensors_read_header(reader->arena, header, file, err));
    if (knows_size(reader))
        QD_TRY(qd_binary_file_check_size(file, (uint64_t)reader->options.declared_size - header.size, "body", err));
    const bool streams = reader->options.sink && !file->column_major;
    QD_TRY(check_limit(reader, streams, header.size + file->data_size, err));
    reader->stage = streams ? STAGE_STREAM : STAGE_HOLD;
    if (streams)
        return begin_stream(reader, reader->options.sink, err);
    QD_TRY(reserve_whole(reader, err));
    const bool is_shown = reader->options.onlooker && !file->column_major && file->data_size >= SHOWN_FROM_BYTES;
    return is_shown ? begin_stream(reader, reader->options.onlooker, err) : QD_OK;
}

static qd_status hold_data(qd_body_reader *reader, qd_bytes data, qd_error *err)
{
    enum { FITS_IN_CACHE = 8 << 20 };
    qd_buffer *held = &reader->held;
    if (reader->file.data_size <= FITS_IN_CACHE)
        return qd_buffer_append(held, data.data, data.size, err);
    QD_TRY(qd_buffer_reserve(held, data.size, err));
    qd_copy_past_caches(held->data + held->size, data.data, data.size);
    held->size += data.size;
    return QD_OK;
}

static qd_status take_data(qd_body_reader *reader, qd_bytes bytes, qd_error *err)
{
    const uint64_t room = reader->header_size + reader->file.data_size - reader->size;
    const qd_bytes data = {bytes.data, qd_min_size(bytes.size, room)};
    reader->size += bytes.size;
    if (reader->stream.sink)
        QD_TRY(qd_element_stream_feed(&reader->stream, data, err));
    if (reader->stage == STAGE_HOLD)
        QD_TRY(hold_data(reader, data, err));
    return bytes.size <= room
               ? QD_OK
               : qd_binary_file_check_size(&reader->file, reader->size - reader->header_size, "body", err);
}

static qd_status hold(qd_body_reader *reader, qd_bytes bytes, qd_error *err)
{
    reader->size += bytes.size;
    return qd_buffer_append(&reader->held, bytes.data, bytes.size, err);
}

/* Takes the file's bytes once its container is known. */
static qd_status take_sniffed(qd_body_reader *reader, qd_bytes bytes, qd_error *err)
{
    if (reader->header_size == 0) {
        QD_TRY(check_limit(reader, false, reader->size + bytes.size, err));
        return hold(reader, bytes, err);
    }
    if (reader->stage == STAGE_HEADER) {
        const size_t taken = qd_min_size(bytes.size, reader->header_size - reader->held.size);
        QD_TRY(hold(reader, (qd_bytes){bytes.data, taken}, err));
        if (reader->held.size < reader->header_size)
            return QD_OK;
        QD_TRY(end_header(reader, err));
        bytes = qd_bytes_after(bytes, taken);
    }
    return take_data(reader, bytes, err);
}

static qd_status begin_file(qd_body_reader *reader, qd_bytes start, qd_error *err)
{
    if (reader->container == QD_CONTAINER_FOREIGN || reader->container == QD_CONTAINER_GZIP)
        return qd_refuse_binary(start, err);
    if (reader->container == QD_CONTAINER_NPY)
        QD_TRY(qd_npy_header_size(start, "body", &reader->header_size, err));
    if (reader->container == QD_CONTAINER_SAFETENSORS)
        QD_TRY(qd_safetensors_header_size(start, &reader->header_size, err));
    reader->stage = reader->header_size > 0 ? STAGE_HEADER : STAGE_HOLD;
    QD_TRY(reader->header_size > 0 ? check_either_limit(reader, reader->header_size, err) : reserve_whole(reader, err));
    return take_sniffed(reader, start, err);
}

/* The start has arrived, or the body has ended sooner. If it is gzip, the stage starts over for what is inside. */
static qd_status end_sniffing(qd_body_reader *reader, qd_error *err)
{
    uint8_t copy[QD_SNIFF_SIZE];
    const qd_bytes start = {memcpy(copy, reader->start, sizeof copy), reader->size};
    reader->size = 0;
    reader->container = qd_sniff(start);
    if (reader->gzip || (reader->container != QD_CONTAINER_GZIP && !reader->options.declared_gzip))
        return begin_file(reader, start, err);
    if (reader->container != QD_CONTAINER_GZIP)
        return qd_fail(err, QD_UNREADABLE, "Content-Encoding",
                       "says gzip, but the body is not; compress it, or leave the header out");
    QD_TRY(qd_gzip_new(reader->arena, &reader->gzip, err));
    return qd_body_reader_feed(reader, start, err);
}

/* Takes from `bytes` what sniffing still needs. */
static qd_status sniff(qd_body_reader *reader, qd_bytes *bytes, qd_error *err)
{
    if (reader->stage != STAGE_SNIFF)
        return QD_OK;
    const size_t taken = qd_min_size(bytes->size, QD_SNIFF_SIZE - reader->size);
    memcpy(reader->start + reader->size, bytes->data, taken);
    reader->size += taken;
    *bytes = qd_bytes_after(*bytes, taken);
    return reader->size == QD_SNIFF_SIZE ? end_sniffing(reader, err) : QD_OK;
}

static qd_status take_compressed(qd_body_reader *reader, qd_bytes bytes, qd_error *err)
{
    for (;;) {
        const size_t size_before = bytes.size;
        qd_bytes piece;
        QD_TRY(qd_gzip_inflate(reader->gzip, &bytes, &piece, err));
        /* Empty members inflate to nothing, and must not go on for ever. */
        reader->compressed_size += size_before - bytes.size;
        QD_TRY(check_either_limit(reader, reader->compressed_size, err));
        if (piece.size == 0)
            return QD_OK;
        QD_TRY(sniff(reader, &piece, err));
        if (piece.size > 0)
            QD_TRY(take_sniffed(reader, piece, err));
        const uint64_t allowance = reader->header_size > 0 ? QD_BINARY_RATIO_FROM_BYTES : QD_GZIP_RATIO_FROM_BYTES;
        QD_TRY(qd_check_inflation(reader->compressed_size, reader->size, allowance, err));
    }
}

qd_status qd_body_reader_feed(qd_body_reader *reader, qd_bytes bytes, qd_error *err)
{
    if (bytes.size > 0 && !reader->gzip)
        QD_TRY(sniff(reader, &bytes, err));
    if (bytes.size == 0)
        return QD_OK;
    return reader->gzip ? take_compressed(reader, bytes, err) : take_sniffed(reader, bytes, err);
}

static bool is_one_json_number(qd_bytes text)
{
    const char *const first = (const char *)text.data;
    const char *const last = first + text.size;
    float value = 0;
    return qd_parse_float(first, last, &value) == last && qd_is_json_number(first, last);
}

/* A table's header may start with a unit in brackets, such as [mV]. No tensor has a letter there but NaN's or
 * Infinity's, and one that is spelt wrongly still ends in a bracket. */
static bool is_json_array(qd_bytes text)
{
    if (text.data[0] != '[')
        return false;
    const int letter = text.size > 1 ? text.data[1] | 0x20 : 0;
    return letter < 'a' || letter > 'z' || text.data[text.size - 1] == ']' || !memchr(text.data, '\n', text.size) ||
           qd_bytes_start_with(text, "[NaN") || qd_bytes_start_with(text, "[Infinity");
}

static qd_status read_text(qd_arena *arena, qd_bytes encoded, qd_body *out, qd_error *err)
{
    qd_bytes text;
    QD_TRY(qd_text_decode(arena, encoded, &text, err));
    const qd_bytes trimmed = qd_bytes_trim(text);
    if (trimmed.size == 0)
        return QD_OK;
    out->format = QD_FORMAT_JSON;
    if (trimmed.data[0] == '{')
        return qd_json_read_members(arena, text, "body", &out->entries, err);

    qd_entry entry = {.kind = QD_ENTRY_JSON, .text = trimmed};
    if (!is_json_array(trimmed) && !is_one_json_number(trimmed)) {
        out->format = QD_FORMAT_TABLE;
        entry = (qd_entry){.kind = QD_ENTRY_TENSOR};
        QD_TRY(qd_check_may_be_table(trimmed, err));
        QD_TRY(qd_csv_read(arena, text, &entry.tensor, err));
    }
    out->entries = (qd_entries){qd_arena_copy(arena, &entry, 1, sizeof entry, err), 1};
    return out->entries.items ? QD_OK : qd_failure(err);
}

static qd_status finish_binary(qd_body_reader *reader, qd_body *out, qd_error *err)
{
    if (reader->stage == STAGE_HEADER)
        return qd_fail(err, QD_UNREADABLE, "body",
                       "is truncated: it ends after %zu of the %zu bytes of its header; " QD_SEND_IT_WHOLE,
                       reader->held.size, reader->header_size);
    QD_TRY(qd_binary_file_check_size(&reader->file, reader->size - reader->header_size, "body", err));
    if (reader->stage == STAGE_HOLD)
        QD_TRY(qd_binary_file_attach(reader->arena, &reader->file, reader->held.data + reader->header_size, err));
    *out = binary_body(reader);
    return QD_OK;
}

qd_status qd_body_reader_finish(qd_body_reader *reader, qd_body *out, qd_error *err)
{
    *out = (qd_body){.format = QD_FORMAT_NONE};
    if (!reader->gzip && reader->stage == STAGE_SNIFF && reader->size > 0)
        QD_TRY(end_sniffing(reader, err));
    if (reader->gzip)
        QD_TRY(qd_gzip_finish(reader->gzip, err));
    if (reader->stage == STAGE_SNIFF && reader->size == 0)
        return QD_OK;
    if (reader->stage == STAGE_SNIFF)
        QD_TRY(end_sniffing(reader, err));

    if (reader->header_size > 0)
        return finish_binary(reader, out, err);
    const qd_bytes held = qd_buffer_bytes(&reader->held);
    if (reader->container == QD_CONTAINER_TEXT)
        return read_text(reader->arena, held, out, err);
    out->format = QD_FORMAT_NPZ;
    return qd_npz_read(reader->arena, held, reader->options.limits.max_body, &out->entries, err);
}
