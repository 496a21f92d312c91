#include "server/http/head.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

typedef struct known_header {
    const char *name;
    size_t offset;
    bool may_repeat; /* The header may come again with another value, which is ignored. */
} known_header;

static const known_header known_headers[] = {
    {"Host", offsetof(qd_head, site.host), false},
    {"Content-Length", offsetof(qd_head, content_length), false},
    {"Content-Type", offsetof(qd_head, request.content_type), true},
    {"Accept", offsetof(qd_head, request.accept), true},
    {"Authorization", offsetof(qd_head, authorization), false},
    {"Idempotency-Key", offsetof(qd_head, request.idempotency_key), false},
    {"Idempotency-Keep", offsetof(qd_head, request.idempotency_keep), false},
    {"Range", offsetof(qd_head, request.conditions.range), true},
    {"If-Range", offsetof(qd_head, request.conditions.if_range), true},
    {"If-Match", offsetof(qd_head, request.conditions.if_match), true},
    {"If-None-Match", offsetof(qd_head, request.conditions.if_none_match), true},
    {"Expect", offsetof(qd_head, expect), true},
    {"Transfer-Encoding", offsetof(qd_head, transfer_encoding), false},
    {"Content-Encoding", offsetof(qd_head, request.content_encoding), false},
    {"X-Request-Id", offsetof(qd_head, request_id), true},
    {"Origin", offsetof(qd_head, site.origin), false},
    {"Sec-Fetch-Site", offsetof(qd_head, site.fetch_site), false},
    {"Sec-Fetch-Mode", offsetof(qd_head, site.fetch_mode), false},
    {"Sec-Fetch-Dest", offsetof(qd_head, site.fetch_dest), false},
    {"Referer", offsetof(qd_head, site.referer), true},
};

static enum MHD_Result note_header(void *state, enum MHD_ValueKind kind, const char *name, const char *value)
{
    (void)kind;
    qd_head *head = state;
    for (const known_header *known = known_headers; known < known_headers + QD_COUNT(known_headers); known++) {
        if (!value || strcasecmp(name, known->name) != 0)
            continue;
        const char **slot = (const char **)(void *)((char *)head + known->offset);
        if (!*slot)
            *slot = value;
        else if (!known->may_repeat && strcmp(*slot, value) != 0)
            head->contradicted = known->name;
        break;
    }
    return MHD_YES;
}

/* libmicrohttpd builds the reply's headers in the buffer that holds the request's. If the request nearly filled that
 * buffer, the call would be carried out and its reply could not be sent, so such a request is refused first. */
static qd_status check_room(struct MHD_Connection *connection, qd_error *err)
{
    enum { BYTES_PER_FIELD = 64 };
    const union MHD_ConnectionInfo *info = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_REQUEST_HEADER_SIZE);
    const size_t fields = (size_t)MHD_get_connection_values(connection, MHD_HEADER_KIND, NULL, NULL) +
                          (size_t)MHD_get_connection_values(connection, MHD_GET_ARGUMENT_KIND, NULL, NULL);
    if (info && info->header_size + fields * BYTES_PER_FIELD > QD_MAX_HEAD_BYTES)
        return qd_fail(err, QD_TOO_LARGE, NULL,
                       "the URL and the headers take more than %d KiB; send long parameters in the body",
                       QD_MAX_HEAD_BYTES >> 10);
    return QD_OK;
}

qd_status qd_head_read(struct MHD_Connection *connection, qd_head *out, qd_error *err)
{
    *out = (qd_head){0};
    MHD_get_connection_values(connection, MHD_HEADER_KIND, note_header, out);
    out->site.accept = out->request.accept;
    out->request.expects_continue = out->expect != NULL;
    QD_TRY(check_room(connection, err));
    if (out->contradicted)
        return qd_fail(err, QD_UNREADABLE, out->contradicted, "came twice, with different values; send it once");
    if (!out->transfer_encoding) {
        /* libmicrohttpd has already refused a length that is not a number. strtoll caps a huge one at INT64_MAX. */
        out->request.content_length = out->content_length ? strtoll(out->content_length, NULL, 10) : 0;
        return QD_OK;
    }
    /* With any encoding but chunked, libmicrohttpd would wait for ever for the body to end. */
    if (strcasecmp(out->transfer_encoding, "chunked") != 0)
        return qd_fail(err, QD_UNREADABLE, "Transfer-Encoding",
                       "only chunked is read; for gzip, send Content-Encoding: gzip");
    /* Given both headers, a proxy and the daemon could disagree on where the body ends (request smuggling). */
    if (out->content_length)
        return qd_fail(err, QD_UNREADABLE, "Transfer-Encoding", "came with Content-Length; send one of the two");
    out->request.content_length = -1;
    return QD_OK;
}
