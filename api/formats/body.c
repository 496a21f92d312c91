/* A body is inflated if it is gzip, and then passes through three stages: its first bytes tell the format; the header
 * of an .npy or safetensors file is collected and parsed; and the rest is buffered, or streamed to the sink. */
#include "api/formats/body.h"

#include <inttypes.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "api/formats/binary/binary_file.h"
#include "api/formats/csv/csv.h"
#include "api/formats/gzip.h"
#include "api/formats/json/json_read.h"
#include "api/formats/json/json_scan.h"
#include "api/formats/sniff.h"
#include "api/formats/text/number_text.h"
#include "api/formats/text/text.h"

/* Less data than this gets no preview, since it is still in the CPU's cache when the handler reads it. */
enum { PREVIEW_FROM_BYTES = 512 << 10 };

typedef enum stage { STAGE_SNIFF, STAGE_HEADER, STAGE_BUFFER, STAGE_STREAM } stage;

struct qd_body_reader {
    qd_arena *arena;
    qd_body_options options;
    qd_gzip *gzip;
    uint64_t compressed_size; /* The bytes that gzip has consumed. */

    /* The members below describe the file itself, after gzip has been undone. */
    stage stage;
    uint8_t start[QD_SNIFF_SIZE];
    uint64_t size; /* The bytes that have arrived. */
    qd_container container;
    qd_buffer buffered;
    bool is_reserved;   /* `buffered` has room for the whole body. */
    size_t header_size; /* 0 unless the file is .npy or safetensors. */
    qd_binary_file file;
    qd_body binary;           /* The format and the entries of `file`, as the sink and the caller get them. */
    qd_element_stream stream; /* `stream.sink` is NULL until a sink or a preview has begun. */
};

const char *qd_find_metadata(const qd_entries *entries, const char *key)
{
    for (size_t i = 0; i < entries->count; i++)
        if (entries->items[i].kind == QD_ENTRY_METADATA && strcmp(entries->items[i].name, key) == 0)
            return (const char *)entries->items[i].text.data;
    return NULL;
}

static bool may_stream(const qd_body_reader *reader)
{
    return reader->options.sink.begin && !reader->options.is_preview;
}

static qd_status check_limit(const qd_body_reader *reader, bool streamed, uint64_t size, qd_error *err)
{
    const uint64_t limit = streamed ? reader->options.limits.max_stream : reader->options.limits.max_body;
    if (size <= limit)
        return QD_OK;
    const bool could_stream = may_stream(reader) && !streamed;
    return qd_fail(err, QD_TOO_LARGE, "body", "%s the limit of %" PRIu64 " bytes; send %s, or raise %s",
                   reader->gzip ? "inflates to more than" : "is larger than", limit,
                   could_stream ? "safetensors or a C-order .npy file, which are streamed" : "less at a time",
                   streamed ? "--max-stream" : "--max-body");
}

/* For use while it is not known whether the body will be streamed. If the route can stream, the larger of --max-body
 * and --max-stream applies, and otherwise --max-body. */
static qd_status check_either_limit(const qd_body_reader *reader, uint64_t size, qd_error *err)
{
    const qd_limits *limits = &reader->options.limits;
    return check_limit(reader, may_stream(reader) && limits->max_stream >= limits->max_body, size, err);
}

qd_status qd_body_reader_new(const qd_context *context, const qd_body_options *options, qd_body_reader **out,
                             qd_error *err)
{
    qd_body_reader *reader = QD_TRY_NEW(qd_arena_alloc(context->arena, 1, sizeof *reader, err));
    *reader = (qd_body_reader){.arena = context->arena, .options = *options, .buffered.arena = context->arena};
    *out = reader;
    return options->declared_size < 0 ? QD_OK : check_either_limit(reader, (uint64_t)options->declared_size, err);
}

static bool knows_size(const qd_body_reader *reader)
{
    return !reader->gzip && reader->options.declared_size >= 0;
}

static qd_status note_filling(const qd_body_reader *reader, size_t more, qd_error *err)
{
    const qd_body_options *options = &reader->options;
    if (!reader->is_reserved || !options->note_filling)
        return QD_OK;
    return options->note_filling(options->filling_state, reader->buffered.data, (size_t)options->declared_size,
                                 reader->buffered.size + more, err);
}

/* Reserves the buffer for the whole body if Content-Length gives its size, which it does not for gzip. Otherwise the
 * buffer grows as bytes arrive, since the size in a file's own header could be a lie that wastes memory. */
static qd_status reserve_whole(qd_body_reader *reader, qd_error *err)
{
    if (!knows_size(reader))
        return QD_OK;
    const size_t size = (size_t)reader->options.declared_size;
    QD_TRY(check_limit(reader, false, size, err));
    QD_TRY(qd_buffer_reserve(&reader->buffered, size - qd_min_size(size, reader->buffered.size), err));
    reader->is_reserved = true;
    return note_filling(reader, 0, err);
}

static qd_status end_header(qd_body_reader *reader, qd_error *err)
{
    const qd_bytes header = qd_buffer_bytes(&reader->buffered);
    qd_binary_file *file = &reader->file;
    QD_TRY(reader->container == QD_CONTAINER_NPY ? qd_npy_read_header(reader->arena, header, "body", file, err)
                                                 : qd_safetensors_read_header(reader->arena, header, file, err));
    reader->binary =
        (qd_body){reader->container == QD_CONTAINER_NPY ? QD_BODY_NPY : QD_BODY_SAFETENSORS, file->entries};
    if (knows_size(reader))
        QD_TRY(qd_binary_file_check_size(file, (uint64_t)reader->options.declared_size - header.size, "body", err));
    const bool streams = may_stream(reader) && !file->column_major;
    QD_TRY(check_limit(reader, streams, header.size + file->data_size, err));
    reader->stage = streams ? STAGE_STREAM : STAGE_BUFFER;
    if (!streams) {
        QD_TRY(reserve_whole(reader, err));
        if (!reader->options.is_preview || file->column_major || file->data_size < PREVIEW_FROM_BYTES)
            return QD_OK;
    }
    const qd_body_sink *sink = &reader->options.sink;
    reader->stream = (qd_element_stream){.arena = reader->arena, .file = file, .sink = sink};
    return sink->begin(sink->state, &reader->binary, err);
}

/* Copies as memcpy does, but with stores that bypass the caches. For a small piece memcpy uses ordinary stores, which
 * first fetch each cache line of `to` from memory: wasted work when the whole buffer will not stay cached. */
static void copy_past_caches(uint8_t *to, const uint8_t *from, size_t size)
{
    size_t done = 0;
#ifdef __SSE2__
    enum { LINE = 64 };
    const size_t head = -(uintptr_t)to % LINE;
    if (size >= head + LINE) {
        memcpy(to, from, head);
        for (done = head; done + LINE <= size; done += LINE)
            for (size_t at = done; at < done + LINE; at += sizeof(__m128i))
                _mm_stream_si128((void *)(to + at), _mm_loadu_si128((const void *)(from + at)));
        _mm_sfence();
    }
#endif
    memcpy(to + done, from + done, size - done);
}

static qd_status buffer_data(qd_body_reader *reader, qd_bytes data, qd_error *err)
{
    enum { FITS_IN_CACHE = 8 << 20 };
    qd_buffer *buffered = &reader->buffered;
    QD_TRY(note_filling(reader, data.size, err));
    if (reader->file.data_size <= FITS_IN_CACHE)
        return qd_buffer_append(buffered, data.data, data.size, err);
    QD_TRY(qd_buffer_reserve(buffered, data.size, err));
    copy_past_caches(buffered->data + buffered->size, data.data, data.size);
    buffered->size += data.size;
    return QD_OK;
}

static qd_status take_data(qd_body_reader *reader, qd_bytes bytes, qd_error *err)
{
    const uint64_t room = reader->header_size + reader->file.data_size - reader->size;
    const qd_bytes data = {bytes.data, qd_min_size(bytes.size, room)};
    reader->size += bytes.size;
    if (reader->stream.sink)
        QD_TRY(qd_element_stream_feed(&reader->stream, data, err));
    if (reader->stage == STAGE_BUFFER)
        QD_TRY(buffer_data(reader, data, err));
    return bytes.size <= room
               ? QD_OK
               : qd_binary_file_check_size(&reader->file, reader->size - reader->header_size, "body", err);
}

static qd_status buffer_bytes(qd_body_reader *reader, qd_bytes bytes, qd_error *err)
{
    QD_TRY(note_filling(reader, bytes.size, err));
    reader->size += bytes.size;
    return qd_buffer_append(&reader->buffered, bytes.data, bytes.size, err);
}

/* Takes the file's next bytes, once its format is known. */
static qd_status take_sniffed(qd_body_reader *reader, qd_bytes bytes, qd_error *err)
{
    if (reader->header_size == 0) {
        QD_TRY(check_limit(reader, false, reader->size + bytes.size, err));
        return buffer_bytes(reader, bytes, err);
    }
    if (reader->stage == STAGE_HEADER) {
        const size_t taken = qd_min_size(bytes.size, reader->header_size - reader->buffered.size);
        QD_TRY(buffer_bytes(reader, (qd_bytes){bytes.data, taken}, err));
        if (reader->buffered.size < reader->header_size)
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
    reader->stage = reader->header_size > 0 ? STAGE_HEADER : STAGE_BUFFER;
    QD_TRY(reader->header_size > 0 ? check_either_limit(reader, reader->header_size, err) : reserve_whole(reader, err));
    return take_sniffed(reader, start, err);
}

/* Tells the format from the first bytes, or from all of a shorter body. For gzip, sniffing begins again on the inflated
 * bytes. */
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

/* Moves bytes from the front of `bytes` to `reader->start`, until there are enough to tell the format. */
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
        /* Empty gzip members inflate to nothing, so the compressed size needs a limit too. */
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

bool qd_body_reader_has_much_work(const qd_body_reader *reader)
{
    /* An .npz file is inflated only once it is whole, so even a small one may hold large tensors. */
    return reader->stage == STAGE_BUFFER &&
           (reader->size >= QD_MUCH_WORK_FROM_BYTES || reader->container == QD_CONTAINER_ZIP);
}

static bool is_one_json_number(qd_bytes text)
{
    const char *const first = (const char *)text.data;
    const char *const last = first + text.size;
    float value = 0;
    return qd_parse_float(first, last, &value) == last && qd_is_json_number(first, last);
}

/* Text that starts with `[` is JSON, unless it is a CSV whose header starts with a unit, such as "[mV]". The text
 * counts as such a CSV if a letter follows the bracket (but not NaN or Infinity), it has several lines, and it does not
 * end in `]`. */
static bool is_json_array(qd_bytes text)
{
    if (text.data[0] != '[')
        return false;
    const int letter = text.size > 1 ? text.data[1] | 0x20 : 0;
    return letter < 'a' || letter > 'z' || text.data[text.size - 1] == ']' || !memchr(text.data, '\n', text.size) ||
           qd_bytes_start_with(text, "[NaN") || qd_bytes_start_with(text, "[Infinity");
}

/* Whether the text begins with a comment that is no part of a CSV file: one of C's, or lines of # before JSON. */
static bool begins_with_comment(qd_bytes text)
{
    if (qd_bytes_start_with(text, "//") || qd_bytes_start_with(text, "/*"))
        return true;
    if (!qd_bytes_start_with(text, "#"))
        return false;
    while (qd_bytes_start_with(text, "#")) {
        qd_take_until(&text, '\n');
        text = qd_bytes_trim(text);
    }
    return text.size > 0 && (text.data[0] == '{' || is_json_array(text));
}

static qd_status read_text(qd_arena *arena, qd_bytes encoded, qd_body *out, qd_error *err)
{
    qd_bytes text;
    QD_TRY(qd_text_decode(arena, encoded, &text, err));
    const qd_bytes trimmed = qd_bytes_trim(text);
    if (trimmed.size == 0)
        return QD_OK;
    out->format = QD_BODY_JSON;
    if (trimmed.data[0] == '{')
        return qd_json_read_members(arena, text, "body", &out->entries, err);

    qd_entry entry = {.kind = QD_ENTRY_JSON, .text = trimmed};
    if (!is_json_array(trimmed) && !is_one_json_number(trimmed)) {
        out->format = QD_BODY_CSV;
        entry = (qd_entry){.kind = QD_ENTRY_TENSOR};
        QD_TRY(qd_check_may_be_csv(trimmed, err));
        const qd_status status = qd_csv_read(arena, text, &entry.tensor, err);
        if (status == QD_UNREADABLE && begins_with_comment(trimmed))
            return qd_fail(err, QD_UNREADABLE, "body",
                           "begins with a comment; JSON has none, and those of CSV begin with #, so remove it");
        QD_TRY(status);
    }
    out->entries = (qd_entries){qd_arena_copy(arena, &entry, 1, sizeof entry, err), 1};
    return out->entries.items ? QD_OK : qd_failure(err);
}

static qd_status finish_binary(qd_body_reader *reader, qd_body *out, qd_error *err)
{
    if (reader->stage == STAGE_HEADER)
        return qd_fail(err, QD_UNREADABLE, "body",
                       "is truncated: it ends after %zu of the %zu bytes of its header; " QD_SEND_IT_WHOLE,
                       reader->buffered.size, reader->header_size);
    QD_TRY(qd_binary_file_check_size(&reader->file, reader->size - reader->header_size, "body", err));
    if (reader->stage == STAGE_BUFFER)
        QD_TRY(qd_binary_file_attach(reader->arena, &reader->file, reader->buffered.data + reader->header_size, err));
    *out = reader->binary;
    return QD_OK;
}

qd_status qd_body_reader_finish(qd_body_reader *reader, qd_body *out, qd_error *err)
{
    *out = (qd_body){.format = QD_BODY_NONE};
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
    const qd_bytes buffered = qd_buffer_bytes(&reader->buffered);
    if (reader->container == QD_CONTAINER_TEXT)
        return read_text(reader->arena, buffered, out, err);
    out->format = QD_BODY_NPZ;
    return qd_npz_read(reader->arena, buffered, reader->options.limits.max_body, &out->entries, err);
}
