/* Finds out whether a client that has sent a FIN is gone, or has closed only its sending side and still waits, as
 * `nc -N` does. The two look alike until something is sent, which a closed socket answers with a reset. */
#ifndef QD_SERVER_HTTP_PROBE_H
#define QD_SERVER_HTTP_PROBE_H

#include "server/http/connections.h"

/* One request's probe. The caller fills the fields down to `started`, and zeroes the rest. */
typedef struct qd_probe {
    qd_connection *connection;
    bool takes_interim_reply; /* HTTP/1.0 has none. */
    double started;           /* When the request began, in qd_seconds. */
    _Atomic bool is_sent;
} qd_probe;

/* Whether the client is known to have gone. This never waits, so a reset may show only at a later call. Any thread may
 * ask, but only while the connection's own thread is in the request's handler. */
bool qd_probe_finds_client_gone(qd_probe *probe);

#endif
