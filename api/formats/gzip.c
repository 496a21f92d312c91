#include "api/formats/gzip.h"

#include <inttypes.h>
#include <limits.h>

#define ZLIB_CONST
#include <zlib.h>

#include "api/formats/binary/binary_file.h"
#include "api/formats/text/text.h"

enum { PIECE_SIZE = 65536, GZIP_WINDOW_BITS = 16 + MAX_WBITS };

struct qd_gzip {
    z_stream stream;
    qd_arena *arena;
    qd_error *err; /* Where `allocate` reports a failure, since zlib cannot pass it an error. */
    uint8_t *piece;
    bool member_ended;
};

static void *allocate(void *state, unsigned count, unsigned size)
{
    qd_gzip *gzip = state;
    return qd_arena_alloc(gzip->arena, count, size, gzip->err);
}

static void leave_to_arena(void *state, void *memory)
{
    (void)state;
    (void)memory;
}

qd_status qd_gzip_new(qd_arena *arena, qd_gzip **out, qd_error *err)
{
    qd_gzip *gzip = QD_TRY_NEW(qd_arena_alloc(arena, 1, sizeof *gzip, err));
    uint8_t *piece = QD_TRY_NEW(qd_arena_alloc(arena, PIECE_SIZE, 1, err));
    *gzip = (qd_gzip){{.zalloc = allocate, .zfree = leave_to_arena, .opaque = gzip}, arena, err, piece, false};
    const int result = inflateInit2(&gzip->stream, GZIP_WINDOW_BITS);
    if (result == Z_MEM_ERROR)
        return qd_failure(err);
    if (result != Z_OK)
        return qd_fail(err, QD_INTERNAL, NULL, "zlib did not start: %s", zError(result));
    *out = gzip;
    return QD_OK;
}

qd_status qd_gzip_inflate(qd_gzip *gzip, qd_bytes *input, qd_bytes *out, qd_error *err)
{
    z_stream *stream = &gzip->stream;
    gzip->err = err;
    stream->next_out = gzip->piece;
    stream->avail_out = PIECE_SIZE;
    do {
        if (gzip->member_ended) {
            /* Some programs pad a gzip file with zeros. The gzip command ignores them, and so does this reader. */
            while (input->size > 0 && input->data[0] == 0)
                *input = qd_bytes_after(*input, 1);
            if (input->size == 0)
                break;
            inflateReset(stream);
        }
        stream->next_in = input->data;
        stream->avail_in = (unsigned)qd_min_size(input->size, UINT_MAX);
        const int result = inflate(stream, Z_NO_FLUSH);
        *input = qd_bytes_after(*input, (size_t)(stream->next_in - input->data));
        gzip->member_ended = result == Z_STREAM_END;
        if (result == Z_MEM_ERROR)
            return qd_failure(err);
        /* If zlib inflated some bytes before it met damage, those bytes are returned, and zlib reports the damage again
         * on the next call. That way the error that a client gets does not depend on how the body was split. */
        if (result != Z_OK && result != Z_STREAM_END && result != Z_BUF_ERROR && stream->avail_out == PIECE_SIZE)
            return qd_fail(err, QD_UNREADABLE, "body", "the gzip data is damaged (%s); " QD_SEND_IT_WHOLE,
                           stream->msg ? stream->msg : zError(result));
    } while (stream->avail_out == PIECE_SIZE && input->size > 0);
    *out = (qd_bytes){gzip->piece, PIECE_SIZE - stream->avail_out};
    return QD_OK;
}

qd_status qd_gzip_finish(const qd_gzip *gzip, qd_error *err)
{
    return gzip->member_ended ? QD_OK
                              : qd_fail(err, QD_UNREADABLE, "body", "the gzip data is truncated; " QD_SEND_IT_WHOLE);
}

qd_status qd_check_inflation(uint64_t compressed, uint64_t inflated, uint64_t allowance, qd_error *err)
{
    if (inflated <= allowance || inflated / QD_MAX_GZIP_RATIO <= compressed)
        return QD_OK;
    return qd_fail(err, QD_TOO_LARGE, "body",
                   "inflates to over %" PRIu64 " bytes at more than %d to 1, as a gzip bomb does; send it "
                   "uncompressed, within --max-body or --max-stream",
                   allowance, QD_MAX_GZIP_RATIO);
}
