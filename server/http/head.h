/* Picks out the request headers that the daemon uses, and checks that they say clearly where the body ends. */
#ifndef QD_SERVER_HTTP_HEAD_H
#define QD_SERVER_HTTP_HEAD_H

#include <microhttpd.h>

#include "api/api.h"
#include "server/access/site_guard.h"

/* The size of libmicrohttpd's buffer for each connection. The buffer holds the request line and the headers, and a body
 * passes through it in pieces of up to half its size. */
enum { QD_CONNECTION_MEMORY = 128 << 10, QD_MAX_HEAD_BYTES = QD_CONNECTION_MEMORY - (16 << 10) };

/* The strings belong to the connection, and are NULL for an absent header. */
typedef struct qd_head {
    qd_request request; /* qd_head_read leaves its method and target to the caller. */
    qd_site_headers site;
    const char *authorization;
    const char *request_id;
    const char *expect;
    const char *content_length;
    const char *transfer_encoding;
    const char *contradicted; /* A header that must have one value but came with two, or NULL. */
} qd_head;

/* Fails if the headers are too long, contradict each other, or leave it unclear where the body ends. The connection
 * must then be closed, since the start of the next request may not be known. */
qd_status qd_head_read(struct MHD_Connection *connection, qd_head *out, qd_error *err);

#endif
