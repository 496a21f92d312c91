/* Implements qd_host (api/api.h), the callbacks through which a route reaches the server. With them it takes a work
 * slot, asks whether its client is still there, and reads the process's state for /readyz, /info and /metrics. */
#ifndef QD_SERVER_HOST_H
#define QD_SERVER_HOST_H

#include "server/http/probe.h"
#include "server/server.h"

typedef struct qd_caller {
    qd_server *server;
    const qd_connection *connection;
    const char *request_id;
    qd_account *account;
    qd_probe *probe;
} qd_caller;

/* Returns the host for one call. It points to `caller`, which must outlast the call. */
qd_host qd_caller_host(qd_caller *caller);

#endif
