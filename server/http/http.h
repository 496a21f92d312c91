/* Starts and stops libmicrohttpd. Each connection gets its own thread, so a handler may block. */
#ifndef QD_SERVER_HTTP_HTTP_H
#define QD_SERVER_HTTP_HTTP_H

#include "server/server.h"

/* Start from `{.listener = -1}`. */
typedef struct qd_http {
    int listener;
    qd_certificate *certificate; /* The one that libmicrohttpd was started with, or NULL without TLS. */
    struct MHD_Daemon *daemon;
} qd_http;

/* Checks the certificate and opens the port. No client is served until qd_http_start. */
qd_status qd_http_open(qd_http *http, qd_server *server, qd_error *err);
qd_status qd_http_start(qd_http *http, qd_server *server, qd_error *err);

/* Refuses new connections, and goes on serving the open ones. */
void qd_http_stop_accepting(qd_http *http);

/* Drops every connection, even one whose reply is unsent, and waits for the handlers to return. It is safe to call
 * after a failed open or start. */
void qd_http_close(qd_http *http);

#endif
