/* The calls that may run for minutes. GET /calls lists them with their progress. Each is stopped when
 * qd_host.check_wanted fails, for instance because its client has gone. */
#ifndef QD_API_CALL_LONG_CALLS_H
#define QD_API_CALL_LONG_CALLS_H

#include <pthread.h>
#include <sys/queue.h>

#include "api/route.h"
#include "core/solver/monitor.h"

typedef struct qd_long_call {
    /* The caller sets the members from `call` to `operations`. */
    qd_call *call;
    const char *session;
    _Atomic(const char *) name, stage; /* The calibrator or weight in hand, and the step, such as "factoring". */
    double operations;                 /* An estimate of the whole call's work, which `done` counts towards. */

    qd_monitor monitor; /* Give this to the computation. */
    _Atomic uint64_t done;
    _Atomic bool is_stopped;
    int64_t started_ms;
    TAILQ_ENTRY(qd_long_call) link;
} qd_long_call;

/* Returns an empty list that all threads may share, or NULL. Release it with free. */
qd_long_calls *qd_long_calls_new(qd_error *err);

/* The call is listed between these two. `status` is how its work ended, and is returned. If the host stopped the work,
 * the host's reason replaces it. */
void qd_long_call_begin(qd_long_call *running);
qd_status qd_long_call_end(qd_long_call *running, qd_status status, qd_error *err);

/* Adds the member `calls` to the reply, with the oldest call first. Only the caller's own sessions are shown. */
qd_status qd_put_long_calls(qd_call *call, qd_error *err);

#endif
