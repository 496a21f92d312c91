#include "api/call/byte_ranges.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#include "api/formats/text/text.h"

#define BLANKS " \t"

/* libmicrohttpd leaves the blanks at the end of a header's value. */
static qd_status copy_trimmed(qd_arena *arena, const char **text, qd_error *err)
{
    size_t length = *text ? strlen(*text) : 0;
    while (length > 0 && strchr(BLANKS, (*text)[length - 1]))
        length--;
    if (*text)
        *text = QD_TRY_NEW(qd_arena_text(arena, *text, length, err));
    return QD_OK;
}

qd_status qd_copy_conditions(qd_arena *arena, const qd_request *request, qd_conditions *out, qd_error *err)
{
    *out = request->conditions;
    if (strcmp(request->method, "GET") != 0)
        out->range = NULL;
    QD_TRY(copy_trimmed(arena, &out->range, err));
    QD_TRY(copy_trimmed(arena, &out->if_range, err));
    QD_TRY(copy_trimmed(arena, &out->if_match, err));
    return copy_trimmed(arena, &out->if_none_match, err);
}

void qd_digest_add(qd_digest *digest, const void *bytes, size_t size)
{
    const XXH128_hash_t added = XXH3_128bits(bytes, size);
    const uint64_t both[] = {digest->high, digest->low, added.high64, added.low64};
    const XXH128_hash_t sum = XXH3_128bits(both, sizeof both);
    *digest = (qd_digest){sum.high64, sum.low64};
}

/* Gives a stream's own digest and size, or else those of the bytes, however they are cut into pieces. */
static qd_digest measure(const qd_response *response, uint64_t *size)
{
    *size = response->stream.size;
    if (response->stream.read)
        return response->stream.digest;
    XXH3_state_t state;
    XXH3_128bits_reset(&state);
    for (size_t i = 0; i < response->pieces.count; i++) {
        XXH3_128bits_update(&state, response->pieces.items[i].data, response->pieces.items[i].size);
        *size += response->pieces.items[i].size;
    }
    const XXH128_hash_t hash = XXH3_128bits_digest(&state);
    return (qd_digest){hash.high64, hash.low64};
}

/* Whether `list` is "*", or has `tag` among its entity tags. A weak one, with W/ before it, counts if `takes_weak`. */
static bool lists_tag(const char *list, const char *tag, bool takes_weak)
{
    if (strcmp(list, "*") == 0)
        return true;
    for (;;) {
        list += strspn(list, BLANKS ",");
        const bool is_weak = strncmp(list, "W/", 2) == 0;
        list += is_weak ? 2 : 0;
        const char *closing = *list == '"' ? strchr(list + 1, '"') : NULL;
        if (!closing)
            return false;
        if ((takes_weak || !is_weak) && strncmp(list, tag, strlen(tag)) == 0)
            return true;
        list = closing + 1;
    }
}

/* Returns false if `*text` does not start with a digit. A number past 64 bits gives UINT64_MAX. */
static bool take_number(const char **text, uint64_t *out)
{
    const size_t digits = strspn(*text, "0123456789");
    *out = digits > 0 ? strtoull(*text, NULL, 10) : 0;
    *text += digits;
    return digits > 0;
}

typedef struct byte_range {
    uint64_t first, end; /* It is empty if the range lies past the file's end. */
} byte_range;

/* Returns false for a header that is to be ignored: one that is malformed, has another unit, or has several ranges. */
static bool read_range(const char *text, uint64_t size, byte_range *out)
{
    if (strncasecmp(text, "bytes=", strlen("bytes=")) != 0)
        return false;
    text += strlen("bytes=");
    text += strspn(text, BLANKS ",");
    uint64_t first = 0, last = 0;
    const bool has_first = take_number(&text, &first);
    if (*text++ != '-')
        return false;
    const bool has_last = take_number(&text, &last);
    if (text[strspn(text, BLANKS ",")] != '\0' || (!has_first && !has_last) || (has_last && last < first))
        return false;
    if (has_first)
        *out = (byte_range){first, has_last && last < size ? last + 1 : size};
    else
        *out = (byte_range){last < size ? size - last : 0, size};
    return true;
}

static void cut_pieces(qd_pieces *pieces, byte_range range)
{
    uint64_t skipped = range.first, wanted = range.end - range.first;
    for (qd_bytes *piece = pieces->items; piece < pieces->items + pieces->count; piece++) {
        const size_t dropped = qd_min_size(skipped, piece->size);
        if (dropped > 0)
            *piece = qd_bytes_after(*piece, dropped);
        piece->size = qd_min_size(piece->size, wanted);
        skipped -= dropped;
        wanted -= piece->size;
    }
}

static qd_status send_range(qd_arena *arena, qd_response *response, byte_range range, uint64_t size, qd_error *err)
{
    const char *text = QD_TRY_NEW(
        qd_arena_format(arena, err, "bytes %" PRIu64 "-%" PRIu64 "/%" PRIu64, range.first, range.end - 1, size));
    qd_response_add_header(response, "Content-Range", text);
    response->status = 206;
    if (!response->stream.read) {
        cut_pieces(&response->pieces, range);
        return QD_OK;
    }
    response->stream.size = range.end - range.first;
    return response->stream.skip(response->stream.state, range.first, err);
}

qd_status qd_apply_conditions(qd_arena *arena, const qd_conditions *conditions, qd_response *response,
                              qd_header *refusal_header, qd_error *err)
{
    uint64_t size = 0;
    const qd_digest digest = measure(response, &size);
    const char *tag =
        QD_TRY_NEW(qd_arena_format(arena, err, "\"%016" PRIx64 "%016" PRIx64 "\"", digest.high, digest.low));
    qd_response_add_header(response, "ETag", tag);
    qd_response_add_header(response, "Accept-Ranges", "bytes");
    if (conditions->if_match && !lists_tag(conditions->if_match, tag, false))
        return qd_fail(err, QD_PRECONDITION_FAILED, "If-Match",
                       "does not have the file's ETag, which is now %s; download all of it again, without this header",
                       tag);
    if (conditions->if_none_match && lists_tag(conditions->if_none_match, tag, true)) {
        response->status = 304; /* The body stays, for its Content-Length. The server does not send it. */
        return QD_OK;
    }

    byte_range range;
    const bool is_same_file = !conditions->if_range || strcmp(conditions->if_range, tag) == 0;
    if (!conditions->range || !is_same_file || !read_range(conditions->range, size, &range))
        return QD_OK;
    if (range.first < range.end)
        return send_range(arena, response, range, size, err);
    *refusal_header = (qd_header){"Content-Range", QD_TRY_NEW(qd_arena_format(arena, err, "bytes */%" PRIu64, size))};
    return qd_fail(err, QD_RANGE_PAST_END, "Range",
                   "has none of the file's %" PRIu64 " bytes; ask for some of those, or leave it out", size);
}
