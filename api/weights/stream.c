#include "api/weights/stream.h"

#include <string.h>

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

qd_status qd_stream_weights(qd_call *call, const char *content_type, qd_bytes header, const qd_stream_part *parts,
                            size_t count, qd_error *err)
{
    weight_stream *stream = QD_TRY_NEW(qd_arena_alloc(call->context.arena, 1, sizeof(*stream), err));
    *stream = (weight_stream){
        .ready = header, .part = parts, .unsent = header.size, .converted = {.arena = call->context.arena}};
    for (size_t i = 0; i < count; i++)
        stream->unsent += parts[i].size;
    stream->context = &call->context;
    qd_call_stream(call, content_type, (qd_stream){stream->unsent, read_stream, stream});
    return QD_OK;
}
