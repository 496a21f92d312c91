/* Hands a response to libmicrohttpd, which sends it after the handler has returned. */
#ifndef QD_SERVER_REPLY_H
#define QD_SERVER_REPLY_H

#include <microhttpd.h>

#include "api/api.h"
#include "server/connections.h"

/* Fill the first group. It and its response must stay where they are until the request has ended. */
typedef struct qd_reply {
    const qd_response *response;
    struct MHD_Connection *http;
    qd_connection *connection;
    const char *request_id;
    bool closes_connection;
    qd_error *err; /* Where a stream that fails midway says why. */

    uint64_t size;
    size_t piece; /* How far the pieces have been copied, if there are too many to send in place. */
    size_t piece_offset;
} qd_reply;

enum MHD_Result qd_reply_queue(qd_reply *reply);

#endif
