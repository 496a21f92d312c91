/* The headers of a request that the daemon heeds. */
#ifndef QD_SERVER_HTTP_HEAD_H
#define QD_SERVER_HTTP_HEAD_H

#include <microhttpd.h>

#include "api/api.h"
#include "server/access/site_guard.h"

/* Each connection's buffer. It holds the first line and the headers, and pieces of a body are up to half of it. */
enum { QD_CONNECTION_MEMORY = 128 << 10, QD_MAX_HEAD_BYTES = QD_CONNECTION_MEMORY - (16 << 10) };

/* Texts belong to the connection, and are NULL when absent. */
typedef struct qd_head {
    qd_request request; /* But for its method and target. */
    qd_site_headers site;
    const char *authorization;
    const char *request_id;
    const char *expect;
    const char *content_length;
    const char *transfer_encoding;
    const char *contradicted; /* The name of a header that came twice, with two values. */
} qd_head;

/* Fails if they are too long, or it is unclear where the body ends, or what a header says. The connection must then be
 * closed. */
qd_status qd_head_read(struct MHD_Connection *connection, qd_head *out, qd_error *err);

#endif
