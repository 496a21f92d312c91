/* All that the process shares between requests. */
#ifndef QD_SERVER_SERVER_H
#define QD_SERVER_SERVER_H

#include "api/api.h"
#include "server/access/tokens.h"
#include "server/http/address.h"
#include "server/http/connections.h"
#include "server/log.h"
#include "server/metrics.h"
#include "server/options.h"
#include "server/resources/memory.h"
#include "server/resources/work_slots.h"
#include "server/resources/workers.h"

typedef enum qd_phase {
    QD_SERVING,
    QD_DRAINING, /* No new connection is accepted, and each open one closes after its next reply. */
    QD_CLOSED,   /* No new call begins. */
} qd_phase;

typedef struct qd_server {
    qd_options options;
    qd_log log;
    qd_address address;
    qd_service service; /* With no allocator and no host: each call gets a copy that has its own. */
    qd_tokens *tokens;  /* NULL if none is needed. */
    qd_memory *memory;
    qd_worker_pool *pool;
    qd_work_slots gate;
    qd_connections connections;
    qd_metrics metrics;
    int64_t start_time; /* In seconds since 1970. */
    char id_prefix[16]; /* Random, so that replicas' request ids differ. */

    _Atomic qd_phase phase;
    _Atomic uint64_t next_id;
    _Atomic size_t requests; /* From their first line until they are logged. */
    _Atomic size_t calls;    /* Those of them that count against --max-connections. */
} qd_server;

/* Opens everything but the socket and the store. Close the server even if this fails. */
qd_status qd_server_open(qd_server *server, const qd_options *options, qd_error *err);
qd_status qd_server_open_store(qd_server *server, qd_error *err);
void qd_server_close(qd_server *server);

/* The most sockets that may be open, with those that only wait or are being refused. */
size_t qd_server_socket_limit(const qd_server *server);

typedef struct qd_caller {
    qd_server *server;
    const qd_connection *connection;
} qd_caller;

/* What the routes ask of the process during one call, which `caller` must outlast. */
qd_host qd_caller_host(qd_caller *caller);

#endif
