#include "server/store/queues/connection_pool.h"

#include <errno.h>
#include <unistd.h>

#include "api/clock.h"

enum { WAIT_MS = 20000, REFUSAL_PAUSE_MS = 1000 };

static qd_status none_came_free(size_t count, qd_error *err)
{
    return qd_fail(err, QD_UNAVAILABLE, NULL,
                   "none of the store's %zu connections came free in %d seconds; try again shortly", count,
                   WAIT_MS / 1000);
}

static void count_wait(qd_connection_pool *pool, int64_t start_us)
{
    pool->context->stats.pool_wait_us += (uint64_t)(qd_clock_us(CLOCK_MONOTONIC) - start_us);
}

/* `*idle` gets an idle connection, or NULL if the caller may open one. */
static qd_status take_idle(qd_connection_pool *pool, int64_t deadline_ms, qd_sql_connection **idle, qd_error *err)
{
    QD_HOLD(&pool->mutex);
    for (bool has_waited = false; !pool->idle && pool->open > 0; has_waited = true) {
        const int64_t now_ms = qd_steady_ms();
        if (now_ms >= pool->may_grow_at_ms)
            break;
        if (now_ms >= deadline_ms)
            return none_came_free(pool->open, err);
        const struct timespec until = qd_deadline_after(pool->may_grow_at_ms - now_ms);
        const int64_t start_us = qd_clock_us(CLOCK_MONOTONIC);
        pool->context->stats.pool_waits += !has_waited;
        pthread_cond_clockwait(&pool->changed, &pool->mutex, CLOCK_MONOTONIC, &until);
        count_wait(pool, start_us);
    }
    *idle = pool->idle;
    if (pool->idle)
        pool->idle = pool->idle->next_idle;
    return QD_OK;
}

static void close_one(qd_connection_pool *pool, qd_sql_connection **connection)
{
    if (!*connection)
        return;
    qd_disconnect(connection);
    QD_HOLD(&pool->mutex);
    pool->open--;
    pthread_cond_broadcast(&pool->changed);
}

static void give_back(qd_connection_pool *pool, qd_sql_connection *connection)
{
    if (!connection || connection->is_lost) {
        close_one(pool, &connection);
        return;
    }
    QD_HOLD(&pool->mutex);
    connection->next_idle = pool->idle;
    pool->idle = connection;
    pthread_cond_signal(&pool->changed);
}

/* Gives QD_BUSY if the server refuses another connection, and the pool has one to wait for. */
static qd_status open_one(qd_connection_pool *pool, qd_sql_connection **out, qd_error *err)
{
    qd_database *database = pool->context->database;
    const qd_status status = qd_connect(database, database->is_shared, out, err);
    QD_HOLD(&pool->mutex);
    pool->open += status == QD_OK;
    if (status != QD_BUSY)
        return status;
    pool->may_grow_at_ms = qd_steady_ms() + REFUSAL_PAUSE_MS;
    if (pool->open == 0)
        err->status = QD_UNAVAILABLE;
    return qd_failure(err);
}

/* A connection that died while idle fails only when it is next used, at BEGIN. The job has not started by then, so it
 * is safe to try once more on a new connection. */
static qd_status connect_and_begin(qd_connection_pool *pool, int64_t deadline_ms, qd_txn *txn, const qd_txn_job *job)
{
    qd_status status = QD_BUSY;
    while (status == QD_BUSY) {
        qd_error ignored;
        QD_TRY(take_idle(pool, deadline_ms, &txn->connection, job->err));
        if (txn->connection && qd_txn_begin(txn, job, &ignored) == QD_OK)
            return QD_OK;
        close_one(pool, &txn->connection);
        status = open_one(pool, &txn->connection, job->err);
    }
    return status == QD_OK ? qd_txn_begin(txn, job, job->err) : status;
}

static qd_status take_place(qd_connection_pool *pool, qd_error *err)
{
    if (sem_trywait(&pool->places) == 0)
        return QD_OK;
    const int64_t start_us = qd_clock_us(CLOCK_MONOTONIC);
    const struct timespec deadline = qd_deadline_after(WAIT_MS);
    pool->context->stats.pool_waits++;
    const bool has_place = TEMP_FAILURE_RETRY(sem_clockwait(&pool->places, CLOCK_MONOTONIC, &deadline)) == 0;
    count_wait(pool, start_us);
    return has_place ? QD_OK : none_came_free(pool->limit, err);
}

bool qd_connection_pool_run(qd_connection_pool *pool, qd_txn_job *job, const qd_followers *followers)
{
    const int64_t deadline_ms = qd_steady_ms() + WAIT_MS;
    job->status = take_place(pool, job->err);
    if (job->status != QD_OK)
        return false;
    qd_txn txn = {.context = pool->context};
    job->status = connect_and_begin(pool, deadline_ms, &txn, job);
    const bool has_begun = job->status == QD_OK;
    if (has_begun)
        qd_txn_run(&txn, job, followers);
    give_back(pool, txn.connection);
    sem_post(&pool->places);
    return has_begun;
}

void qd_connection_pool_close(qd_connection_pool *pool)
{
    while (pool->idle) {
        qd_sql_connection *connection = pool->idle;
        pool->idle = connection->next_idle;
        qd_disconnect(&connection);
    }
}
