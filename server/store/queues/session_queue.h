/* The queue for writes to a session on PostgreSQL. They must run one at a time anyway, so they wait here, where they
 * hold no connection that another session could use. The first of a session takes a connection, and those behind it are
 * its followers. */
#ifndef QD_SERVER_STORE_QUEUES_SESSION_QUEUE_H
#define QD_SERVER_STORE_QUEUES_SESSION_QUEUE_H

#include <sys/queue.h>

#include "server/store/queues/connection_pool.h"

typedef struct qd_session_queue {
    qd_connection_pool *pool;
    pthread_mutex_t mutex;
    TAILQ_HEAD(, qd_queued_job) jobs; /* Those of all sessions, in order of arrival. */
    uint64_t arrivals;
} qd_session_queue;

/* Returns once `job`, which names its session, has been committed or has failed. */
void qd_session_queue_run(qd_session_queue *queue, qd_txn_job *job);

#endif
