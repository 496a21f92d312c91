/* The long calls that this process is running, each with the session that it visits. A visited session does not expire,
 * and the sweeper keeps postponing its stored expiry so that other replicas agree. */
#ifndef QD_SERVER_STORE_TRANSACTIONS_VISITS_H
#define QD_SERVER_STORE_TRANSACTIONS_VISITS_H

#include <pthread.h>
#include <sys/queue.h>

#include "api/limits.h"
#include "api/store.h"

typedef struct qd_session_name {
    char text[QD_MAX_SESSION_BYTES + 1];
} qd_session_name;

struct qd_visit {
    qd_store *store;
    LIST_ENTRY(qd_visit) link;
    qd_session_name name;
    int64_t began_ms;       /* By the database's clock. */
    int64_t began_local_ms; /* By this process's steady clock. */
    /* The id of the session's row, which tells it from a later session of the same name. It is 0 until one is found. */
    _Atomic int64_t session;
    _Atomic int64_t ttl_seconds;
};

typedef struct qd_visits {
    pthread_mutex_t mutex;
    LIST_HEAD(, qd_visit) list;
} qd_visits;

void qd_add_visit(qd_visits *visits, qd_visit *visit);
void qd_remove_visit(qd_visits *visits, qd_visit *visit);

typedef struct qd_sighting {
    const char *name;
    int64_t session, ttl_seconds, expires_ms;
} qd_sighting;

/* Returns whether a call is visiting this session. A visit that began before the session was made takes it as its own
 * from here on. */
bool qd_match_visits(qd_visits *visits, qd_sighting seen);

/* Gives the names of the visited sessions, which the caller must free. Returns false if there is no memory. */
bool qd_copy_visited_names(qd_visits *visits, qd_session_name **out, size_t *count);

/* Whether the sweeper's usual pause is too long to keep this session, or any visited session, from expiring. */
bool qd_is_urgent_visit(const qd_visit *visit);
bool qd_has_urgent_visit(qd_visits *visits);

#endif
