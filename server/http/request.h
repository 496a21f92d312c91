/* One request and its reply, on the connection's own thread: admit it, feed its call, answer, and log it. */
#ifndef QD_SERVER_HTTP_REQUEST_H
#define QD_SERVER_HTTP_REQUEST_H

#include <microhttpd.h>

#include "server/server.h"

typedef struct qd_http_request qd_http_request;

/* Once the request's first line is read. Returns NULL if there is no memory. */
qd_http_request *qd_http_request_new(qd_server *server, struct MHD_Connection *http, qd_connection *connection,
                                     const char *target);

/* Called first with the headers, then with each piece of the body, and last with an empty piece.
 * `left` gets how many bytes at the piece's end are to come again. MHD_NO closes the connection. */
enum MHD_Result qd_http_request_advance(qd_http_request *request, const char *method, qd_bytes piece, size_t *left);

/* Logs, counts and frees it, however far it got. */
void qd_http_request_end(qd_http_request *request, enum MHD_RequestTerminationCode how);

#endif
