#include "server/store/transactions/connection_pool.h"

#include <errno.h>
#include <unistd.h>

#include "api/clock.h"

enum { WAIT_MS = 20000 };

/* Waits until the pool is below its limit. `*idle` gets an idle connection, or NULL if the caller must open one. */
static qd_status take_place(qd_connection_pool *pool, qd_sql_connection **idle, qd_error *err)
{
    const struct timespec deadline = qd_deadline_after(WAIT_MS);
    if (TEMP_FAILURE_RETRY(sem_clockwait(&pool->places, CLOCK_MONOTONIC, &deadline)) != 0)
        return qd_fail(err, QD_UNAVAILABLE, NULL,
                       "none of the store's %zu connections came free in %d seconds; try again shortly", pool->limit,
                       WAIT_MS / 1000);
    QD_HOLD(&pool->mutex);
    *idle = pool->idle;
    if (pool->idle)
        pool->idle = pool->idle->next_idle;
    return QD_OK;
}

static void leave_place(qd_connection_pool *pool, qd_sql_connection *connection)
{
    if (connection && !connection->is_lost) {
        QD_HOLD(&pool->mutex);
        connection->next_idle = pool->idle;
        pool->idle = connection;
    } else {
        qd_disconnect(&connection);
    }
    sem_post(&pool->places);
}

/* A connection that died while idle fails only when it is next used, at BEGIN. The job has not started by then, so it
 * is safe to try once more on a new connection. */
static qd_status connect_and_begin(qd_txn *txn, const qd_txn_job *job)
{
    qd_error ignored;
    if (txn->connection && qd_txn_begin(txn, job, &ignored) == QD_OK)
        return QD_OK;
    qd_disconnect(&txn->connection);
    QD_TRY(qd_connect(txn->context->database, txn->context->database->is_shared, &txn->connection, job->err));
    return qd_txn_begin(txn, job, job->err);
}

void qd_connection_pool_run(qd_connection_pool *pool, qd_txn_job *job)
{
    qd_txn txn = {.context = pool->context};
    job->status = take_place(pool, &txn.connection, job->err);
    if (job->status != QD_OK)
        return;
    job->status = connect_and_begin(&txn, job);
    if (job->status == QD_OK) {
        qd_txn_run(&txn, job);
        qd_txn_end(&txn, job);
    }
    leave_place(pool, txn.connection);
}

void qd_connection_pool_close(qd_connection_pool *pool)
{
    while (pool->idle) {
        qd_sql_connection *connection = pool->idle;
        pool->idle = connection->next_idle;
        qd_disconnect(&connection);
    }
}
