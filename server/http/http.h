/* libmicrohttpd, with a thread for each connection, so that a handler may block. */
#ifndef QD_SERVER_HTTP_HTTP_H
#define QD_SERVER_HTTP_HTTP_H

#include "server/server.h"

/* Start from `{.listener = -1}`. */
typedef struct qd_http {
    int listener;
    char *certificate; /* PEM text, or NULL without TLS. */
    char *key;
    struct MHD_Daemon *daemon;
} qd_http;

/* Takes the port and checks the certificate, but accepts nobody yet. */
qd_status qd_http_open(qd_http *http, qd_server *server, qd_error *err);
qd_status qd_http_start(qd_http *http, qd_server *server, qd_error *err);

/* Refuses new connections, and goes on serving the open ones. */
void qd_http_stop_accepting(qd_http *http);

/* Drops every connection, with any reply that is not yet sent, and waits for the handlers. At any point. */
void qd_http_close(qd_http *http);

#endif
