/* Hands a response to libmicrohttpd, which sends it after the handler has returned. */
#ifndef QD_SERVER_HTTP_SEND_H
#define QD_SERVER_HTTP_SEND_H

#include <microhttpd.h>

#include "api/api.h"
#include "server/http/connections.h"

/* Fill the first group. It and its response must stay where they are until the request has ended. */
typedef struct qd_sender {
    const qd_response *response;
    struct MHD_Connection *http;
    qd_connection *connection;
    const char *request_id;
    bool closes_connection;
    qd_error *err; /* Where a stream that fails midway says why. */

    uint64_t size;
    size_t piece; /* How far the pieces have been copied, if there are too many to send in place. */
    size_t piece_offset;
} qd_sender;

enum MHD_Result qd_sender_queue(qd_sender *reply);

#endif
