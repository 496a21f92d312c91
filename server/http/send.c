#include "server/http/send.h"

#include <string.h>

enum {
    /* Up to this many pieces are sent without copying their bytes. libmicrohttpd keeps the list of them in the
     * connection's small buffer, which a longer list might not fit. */
    MAX_PIECES_IN_PLACE = 256,
    BLOCK_SIZE = 256 << 10,
    /* A reply of up to this size goes out in one write or not at all, so it is spared the system calls for counting. */
    ONE_WRITE_BYTES = 4 << 10,
};

static ssize_t read_stream(void *state, uint64_t position, char *out, size_t capacity)
{
    qd_sender *reply = state;
    const qd_stream *stream = &reply->response->stream;
    if (position >= reply->size)
        return MHD_CONTENT_READER_END_OF_STREAM;

    size_t written = 0;
    qd_error err;
    const double seconds_left = qd_connection_pause(reply->connection);
    const qd_status status =
        stream->read(stream->state, (uint8_t *)out, qd_min_size(capacity, reply->size - position), &written, &err);
    qd_connection_resume(reply->connection, seconds_left);
    if (status != QD_OK)
        *reply->err = err;
    return status == QD_OK && written > 0 ? (ssize_t)written : MHD_CONTENT_READER_END_WITH_ERROR;
}

static ssize_t copy_pieces(void *state, uint64_t position, char *out, size_t capacity)
{
    (void)position;
    qd_sender *reply = state;
    const qd_pieces *pieces = &reply->response->pieces;
    size_t written = 0;
    while (written < capacity && reply->piece < pieces->count) {
        const qd_bytes piece = pieces->items[reply->piece];
        const size_t size = qd_min_size(piece.size - reply->piece_offset, capacity - written);
        if (size > 0)
            memcpy(out + written, piece.data + reply->piece_offset, size);
        written += size;
        reply->piece_offset += size;
        if (reply->piece_offset == piece.size) {
            reply->piece++;
            reply->piece_offset = 0;
        }
    }
    return written > 0 ? (ssize_t)written : MHD_CONTENT_READER_END_OF_STREAM;
}

static struct MHD_Response *make_body(qd_sender *reply)
{
    const qd_response *response = reply->response;
    if (response->stream.read) {
        reply->size = response->stream.size;
        return MHD_create_response_from_callback(reply->size, BLOCK_SIZE, read_stream, reply, NULL);
    }
    const qd_pieces *pieces = &response->pieces;
    for (size_t i = 0; i < pieces->count; i++)
        reply->size += pieces->items[i].size;
    if (pieces->count > MAX_PIECES_IN_PLACE)
        return MHD_create_response_from_callback(reply->size, BLOCK_SIZE, copy_pieces, reply, NULL);

    struct MHD_IoVec vector[MAX_PIECES_IN_PLACE];
    for (size_t i = 0; i < pieces->count; i++)
        vector[i] = (struct MHD_IoVec){pieces->items[i].data, pieces->items[i].size};
    return MHD_create_response_from_iovec(pieces->count > 0 ? vector : NULL, (unsigned)pieces->count, NULL, NULL);
}

/* Returns false if libmicrohttpd refuses a header, as it does when the value holds a line break. */
static bool add_headers(struct MHD_Response *made, const qd_sender *reply)
{
    const qd_response *response = reply->response;
    const qd_header own[] = {
        {"Content-Type", response->content_type},
        {"X-Request-Id", reply->request_id},
        {"X-Content-Type-Options", "nosniff"}, /* Stops a browser from rendering markup in a reply as HTML. */
        {"Connection", reply->closes_connection ? "close" : NULL},
    };
    bool is_whole = true;
    for (size_t i = 0; i < response->header_count; i++)
        is_whole &= MHD_add_response_header(made, response->headers[i].name, response->headers[i].value) == MHD_YES;
    for (size_t i = 0; i < QD_COUNT(own); i++)
        is_whole &= !own[i].value || MHD_add_response_header(made, own[i].name, own[i].value) == MHD_YES;
    return is_whole;
}

enum MHD_Result qd_sender_queue(qd_sender *reply)
{
    struct MHD_Response *made = make_body(reply);
    if (reply->size > ONE_WRITE_BYTES)
        reply->written_before = qd_connection_count_written(reply->connection);
    enum MHD_Result result = MHD_NO;
    if (made && add_headers(made, reply))
        result = MHD_queue_response(reply->http, (unsigned)reply->response->status, made);
    if (made)
        MHD_destroy_response(made);
    if (result == MHD_NO)
        qd_set_error(reply->err, QD_INTERNAL, NULL, "libmicrohttpd did not take the reply");

    qd_connection_expect(reply->connection, reply->size);
    reply->connection->is_replying = true;
    return result;
}

uint64_t qd_sender_count_written(const qd_sender *reply)
{
    const uint64_t written = reply->size > ONE_WRITE_BYTES ? qd_connection_count_written(reply->connection) : 0;
    return written > reply->written_before ? qd_min_size(written - reply->written_before, reply->size) : 0;
}
