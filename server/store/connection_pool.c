/* Connections that are opened when needed, and each run one job at a time. */
#include "server/store/clock.h"
#include "server/store/internal.h"

enum { WAIT_MS = 20000 };

/* Takes a place in the pool, with an idle connection if there is one. */
static qd_status take_place(qd_connection_pool *pool, qd_sql_connection **idle, qd_error *err)
{
    const struct timespec deadline = qd_deadline_after(WAIT_MS);
    pthread_mutex_lock(&pool->mutex);
    int waited = 0;
    while (pool->taken == pool->limit && waited == 0)
        waited = pthread_cond_clockwait(&pool->has_room, &pool->mutex, CLOCK_MONOTONIC, &deadline);
    const bool has_room = pool->taken < pool->limit;
    if (has_room) {
        pool->taken++;
        *idle = pool->idle;
        if (pool->idle)
            pool->idle = pool->idle->next_idle;
    }
    pthread_mutex_unlock(&pool->mutex);
    if (!has_room)
        return qd_fail(err, QD_UNAVAILABLE, NULL,
                       "none of the store's %zu connections came free in %d seconds; try again shortly", pool->limit,
                       WAIT_MS / 1000);
    return QD_OK;
}

static void leave_place(qd_store *store, qd_sql_connection *connection)
{
    qd_connection_pool *pool = &store->pool;
    if (connection && connection->is_lost) {
        store->database->driver->disconnect(connection);
        connection = NULL;
    }
    pthread_mutex_lock(&pool->mutex);
    pool->taken--;
    if (connection) {
        connection->next_idle = pool->idle;
        pool->idle = connection;
    }
    pthread_cond_signal(&pool->has_room);
    pthread_mutex_unlock(&pool->mutex);
}

static qd_status begin(qd_txn *txn, const qd_txn_job *job, qd_error *err)
{
    return job->access == QD_ACCESS_DIRECT ? QD_OK : qd_txn_begin(txn, job, err);
}

/* A connection that died while idle shows it only when used. Nothing has been done by then, so a new one takes over. */
static qd_status connect_and_begin(qd_txn *txn, const qd_txn_job *job)
{
    qd_database *database = txn->store->database;
    if (txn->connection) {
        if (begin(txn, job, &txn->breakage) == QD_OK)
            return QD_OK;
        database->driver->disconnect(txn->connection);
        txn->connection = NULL;
    }
    QD_TRY(database->driver->connect(database, database->is_shared, &txn->connection, job->err));
    return begin(txn, job, job->err);
}

void qd_connection_pool_run(qd_store *store, qd_txn_job *job)
{
    qd_txn txn = {.store = store};
    job->status = take_place(&store->pool, &txn.connection, job->err);
    if (job->status != QD_OK)
        return;
    job->status = connect_and_begin(&txn, job);
    if (job->status == QD_OK)
        qd_txn_run_alone(&txn, job);
    leave_place(store, txn.connection);
}

void qd_connection_pool_drain(qd_store *store)
{
    while (store->pool.idle) {
        qd_sql_connection *connection = store->pool.idle;
        store->pool.idle = connection->next_idle;
        store->database->driver->disconnect(connection);
    }
}
