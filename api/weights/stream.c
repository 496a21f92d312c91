#include "api/weights/stream.h"

#include <string.h>

#include "api/call/byte_ranges.h"
#include "api/formats/text/text.h"

typedef struct weight_stream {
    qd_bytes ready;             /* These bytes have been made, and not yet sent. */
    const qd_stream_part *part; /* The part that is being made. */
    size_t done;                /* How many bytes of that part have been made. */
    uint64_t unsent;
    const qd_context *context;
    qd_cursor *cursor;
    qd_buffer converted;
} weight_stream;

/* Makes the next bytes of the reply. A converted part's go to `stream->ready`. Any other part's go straight to `out`,
 * and `*direct` gets their count. */
static qd_status make_more(weight_stream *stream, uint8_t *out, size_t capacity, size_t *direct, qd_error *err)
{
    while (stream->done == stream->part->size) {
        stream->part++;
        stream->done = 0;
    }
    const qd_stream_part *part = stream->part;
    if (part->bytes) {
        stream->ready = (qd_bytes){part->bytes, part->size};
        stream->done = part->size;
        return QD_OK;
    }
    if (stream->done == 0)
        QD_TRY(qd_cursor_open(stream->context, part->source, part->view, &stream->cursor, err));
    if (!part->convert) {
        *direct = qd_min_size(capacity, part->size - stream->done);
        stream->done += *direct;
        return qd_cursor_read(stream->cursor, *direct, out, err);
    }
    stream->converted.size = 0;
    QD_TRY(part->convert(part, stream->cursor, stream->done, &stream->converted, err));
    stream->ready = qd_buffer_bytes(&stream->converted);
    stream->done += stream->ready.size;
    return QD_OK;
}

static qd_status read_stream(void *state, uint8_t *out, size_t capacity, size_t *written, qd_error *err)
{
    weight_stream *stream = state;
    *written = 0;
    while (*written < capacity && stream->unsent > 0) {
        size_t size = qd_min_size(capacity - *written, stream->ready.size);
        if (size > 0) {
            memcpy(out + *written, stream->ready.data, size);
            stream->ready = (qd_bytes){stream->ready.data + size, stream->ready.size - size};
        } else {
            QD_TRY(make_more(stream, out + *written, capacity - *written, &size, err));
        }
        *written += size;
        stream->unsent -= size;
    }
    return QD_OK;
}

static qd_status skip_stream(void *state, uint64_t count, qd_error *err)
{
    weight_stream *stream = state;
    stream->unsent -= count;
    if (count >= stream->ready.size) {
        count -= stream->ready.size;
        stream->ready.size = 0;
        while (count >= stream->part->size)
            count -= stream->part++->size;
        const qd_stream_part *part = stream->part;
        const size_t made = part->convert ? part->stride.made : 1, read = part->convert ? part->stride.read : 1;
        if (!part->bytes && count >= made) {
            QD_TRY(qd_cursor_open(stream->context, part->source, part->view, &stream->cursor, err));
            QD_TRY(qd_cursor_skip(stream->cursor, count / made * read, err));
            stream->done = count / made * made;
            count %= made;
        }
    }
    /* What is left lies in the header, in a part that is in memory, or in one stride, and none of those is direct. */
    while (count > stream->ready.size) {
        count -= stream->ready.size;
        size_t direct = 0;
        QD_TRY(make_more(stream, NULL, 0, &direct, err));
    }
    if (count > 0)
        stream->ready = qd_bytes_after(stream->ready, count);
    return QD_OK;
}

/* The header gives each part's type and shape, and a blob never changes, so nothing else can change a byte. */
static qd_digest digest_sources(qd_bytes header, const qd_stream_part *parts, size_t count)
{
    qd_digest digest = {0};
    qd_digest_add(&digest, header.data, header.size);
    for (const qd_stream_part *part = parts; part < parts + count; part++) {
        if (part->bytes)
            qd_digest_add(&digest, part->bytes, part->size);
        else
            qd_digest_add(&digest, &part->source->weight.blob, sizeof part->source->weight.blob);
    }
    return digest;
}

qd_status qd_stream_weights(qd_call *call, const char *content_type, qd_bytes header, const qd_stream_part *parts,
                            size_t count, qd_error *err)
{
    weight_stream *stream = QD_TRY_NEW(qd_arena_alloc(call->context.arena, 1, sizeof(*stream), err));
    *stream = (weight_stream){
        .ready = header, .part = parts, .unsent = header.size, .converted = {.arena = call->context.arena}};
    for (size_t i = 0; i < count; i++)
        stream->unsent += parts[i].size;
    stream->context = &call->context;
    qd_call_stream(call, content_type,
                   (qd_stream){stream->unsent, read_stream, stream, skip_stream, digest_sources(header, parts, count)});
    return QD_OK;
}
