/* Hands a response to libmicrohttpd, which sends it after the handler has returned. */
#ifndef QD_SERVER_HTTP_SEND_H
#define QD_SERVER_HTTP_SEND_H

#include <microhttpd.h>

#include "api/api.h"
#include "server/http/connections.h"

/* The caller fills the fields down to `err`, and zeroes the rest. libmicrohttpd reads this struct and the response
 * while it sends, so neither may move or be freed until the request has ended. */
typedef struct qd_sender {
    const qd_response *response;
    struct MHD_Connection *http;
    qd_connection *connection;
    const char *request_id;
    bool closes_connection;
    qd_error *err; /* Receives the error if the reply cannot be queued, or its stream fails midway. */

    uint64_t size;
    uint64_t written_before; /* The connection's count of written bytes when the reply began. */
    size_t piece;            /* With `piece_offset`, how far a reply of very many pieces has been copied out. */
    size_t piece_offset;
} qd_sender;

enum MHD_Result qd_sender_queue(qd_sender *reply);

/* How much of a reply that was cut had been written. libmicrohttpd does not tell, so this is the kernel's count, which
 * includes the headers and what TLS adds. It is never more than the body's size. */
uint64_t qd_sender_count_written(const qd_sender *reply);

#endif
