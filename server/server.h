/* The state that all requests share, and the opening and closing of it. */
#ifndef QD_SERVER_SERVER_H
#define QD_SERVER_SERVER_H

#include "api/api.h"
#include "server/access/certificate.h"
#include "server/access/tokens.h"
#include "server/http/address.h"
#include "server/http/connections.h"
#include "server/log.h"
#include "server/metrics.h"
#include "server/options.h"
#include "server/resources/memory.h"
#include "server/resources/work_slots.h"

typedef enum qd_phase {
    QD_SERVING,
    QD_DRAINING, /* New connections are refused, and each open connection closes after its next reply. */
    /* The wait for calls to finish is over. New calls get 503, except on routes exempt from load limits. */
    QD_CLOSED,
} qd_phase;

typedef struct qd_server {
    qd_options options;
    qd_log log;
    qd_address address;
    qd_service service; /* A template: each call copies it, and fills in its own allocator, host and rights. */
    qd_tokens tokens;   /* Empty without --token-file. */
    qd_tls tls;
    qd_memory memory;
    qd_work_slots work_slots;
    qd_connections connections;
    size_t socket_limit; /* The most client sockets that may be open, counting the idle, refused and closing ones. */
    qd_metrics metrics;
    int64_t start_time; /* In seconds since 1970. */
    char id_prefix[16]; /* The random start of every request id, so that replicas' ids differ. */

    _Atomic qd_phase phase;
    _Atomic uint64_t next_id;
    _Atomic size_t requests; /* Requests in progress, each from its first line until it has been logged. */
    _Atomic size_t calls;    /* Those requests that count against --max-connections. */
} qd_server;

/* The web page served at /. At build time, web/assemble.cmake joins that folder's files into these two constants. */
extern const qd_bytes qd_page_html;
extern const char qd_page_policy[]; /* The page's Content-Security-Policy header. */

/* While `*kernels` fails its comparison with the scalar table, this warns and replaces it with the next slower one. */
qd_status qd_server_check_kernels(const qd_log *log, const qd_kernels **kernels, qd_error *err);

/* Opens everything but the listening socket and the store. Call qd_server_close even if this fails. */
qd_status qd_server_open(qd_server *server, const qd_options *options, qd_error *err);
qd_status qd_server_open_store(qd_server *server, qd_error *err);
void qd_server_close(qd_server *server);

#endif
