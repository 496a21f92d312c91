/* The life of one HTTP request, on its connection's thread: checking access and load, passing the body to the API,
 * sending the reply, and logging. */
#ifndef QD_SERVER_HTTP_REQUEST_H
#define QD_SERVER_HTTP_REQUEST_H

#include <microhttpd.h>

#include "server/server.h"

typedef struct qd_http_request qd_http_request;

/* Call this when the request line has been read. Returns NULL if there is no memory. */
qd_http_request *qd_http_request_new(qd_server *server, struct MHD_Connection *http, qd_connection *connection,
                                     const char *target);

/* Call this once when the headers have arrived, then with each piece of the body, and last with an empty piece. `*left`
 * receives the number of bytes at the end of the piece that were not consumed, and must be passed again. A result of
 * MHD_NO closes the connection. */
enum MHD_Result qd_http_request_advance(qd_http_request *request, const char *method, qd_bytes piece, size_t *left);

/* Logs the request, counts it in the metrics and frees it, whether or not it was completed. */
void qd_http_request_end(qd_http_request *request, enum MHD_RequestTerminationCode how);

#endif
