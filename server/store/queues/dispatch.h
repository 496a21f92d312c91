/* Sends each job to the writer, its session's queue or the connection pool. dispatch.c implements qd_store_read,
 * qd_store_write and qd_store_remove of api/store.h. */
#ifndef QD_SERVER_STORE_QUEUES_DISPATCH_H
#define QD_SERVER_STORE_QUEUES_DISPATCH_H

#include <sys/queue.h>

#include "server/store/queues/session_queue.h"
#include "server/store/queues/writer.h"

struct qd_store {
    qd_txn_context context;
    qd_connection_pool pool;
    qd_writer writer;
    qd_session_queue session_queue;

    pthread_mutex_t leases_mutex;
    LIST_HEAD(, qd_lease) leases;
    pthread_t sweeper;
    bool has_sweeper;
};

/* Runs the store's own work, such as a sweep. Such work is left out of the metrics. */
qd_status qd_run_in_background(qd_store *store, qd_access access, qd_store_work work, void *state, qd_error *err);

/* Whether a write would now wait for a pending sweep. */
bool qd_is_short_of_room(const qd_store *store);

#endif
