/* A bounded set of connections, each opened when it is first needed. With PostgreSQL every job runs on one of these,
 * and with a SQLite file every read does. A store in memory uses none. */
#ifndef QD_SERVER_STORE_QUEUES_CONNECTION_POOL_H
#define QD_SERVER_STORE_QUEUES_CONNECTION_POOL_H

#include "server/store/transactions/transaction.h"

typedef struct qd_connection_pool {
    qd_txn_context *context;
    size_t limit;
    sem_t places;           /* Counts how many more connections may be in use at once. */
    pthread_mutex_t mutex;  /* Guards the members below. */
    pthread_cond_t changed; /* A connection has become idle, or has been closed. */
    qd_sql_connection *idle;
    size_t open;            /* Counts the connections that are idle or in use. */
    int64_t may_grow_at_ms; /* After the server has refused a connection, it is not asked again until this time. */
} qd_connection_pool;

/* Waits for a connection, and runs `job` and its followers, which may be NULL, as one transaction. Returns false if the
 * job failed because no transaction could be begun. */
bool qd_connection_pool_run(qd_connection_pool *pool, qd_txn_job *job, const qd_followers *followers);

/* Closes the connections. No job may be running. */
void qd_connection_pool_close(qd_connection_pool *pool);

#endif
