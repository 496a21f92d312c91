#include "server/store/transactions/transaction.h"

#include <inttypes.h>

#include "api/clock.h"

qd_status qd_txn_begin(qd_txn *txn, const qd_txn_job *first, qd_error *err)
{
    txn->connection->access = first->access;
    txn->connection->uses_reserve = first->uses_reserve;
    txn->is_background = first->is_background;
    if (first->access != QD_ACCESS_DIRECT)
        QD_TRY(txn->connection->driver->begin(txn->connection, &txn->now_ms, err));
    txn->now_ms += txn->context->skipped_ms;
    return QD_OK;
}

qd_status qd_txn_leave_session(qd_txn *txn, qd_error *err)
{
    const qd_session_row row = txn->session;
    txn->session = (qd_session_row){0};
    if (!row.is_changed)
        return QD_OK;
    return QD_SQL(txn, err,
                  "UPDATE sessions SET ttl_seconds = $2, expires_ms = $3, calibrators = $4, weights = $5, size = $6 "
                  "WHERE id = $1",
                  qd_sql_int(row.id), qd_sql_int(row.ttl_seconds), qd_sql_int(row.expires_ms),
                  qd_sql_int(row.counts[QD_CALIBRATOR_COUNT]), qd_sql_int(row.counts[QD_WEIGHT_COUNT]),
                  qd_sql_int(row.size));
}

/* The table `totals` has running counts of sessions and bytes, so that checking a quota costs the same however much is
 * stored. Each count is the sum over this many rows, at most. */
enum { SHARDS = 16 };

static qd_status read_totals(qd_txn *txn, uint64_t *sessions, uint64_t *bytes, qd_error *err)
{
    QD_TRY(QD_SQL_PLAIN(txn, err,
                        "SELECT CAST(coalesce(sum(sessions), 0) AS bigint), CAST(coalesce(sum(size), 0) AS bigint) "
                        "FROM totals"));
    *sessions = (uint64_t)qd_column_int(txn, 0);
    *bytes = (uint64_t)qd_column_int(txn, 1);
    return QD_OK;
}

qd_status qd_measure_totals(qd_txn *txn, void *state, qd_error *err)
{
    (void)state;
    uint64_t sessions = 0, bytes = 0;
    QD_TRY(read_totals(txn, &sessions, &bytes, err));
    txn->context->stats.sessions = sessions;
    txn->context->stats.stored_bytes = bytes;
    return QD_OK;
}

/* Adds the job's `added_sessions` and `added_bytes` to the table `totals`. Gives QD_FULL if a count has grown and is
 * above its quota, except that QD_ACCESS_REMOVE may exceed the quota of bytes. */
static qd_status update_totals(qd_txn *txn, qd_error *err)
{
    if (txn->added_sessions == 0 && txn->added_bytes == 0)
        return QD_OK;
    qd_txn_context *context = txn->context;
    const qd_store_options *quotas = &context->options;
    const bool checks_sessions = quotas->max_sessions > 0 && txn->added_sessions > 0;
    const bool checks_bytes =
        quotas->max_stored_bytes > 0 && txn->added_bytes > 0 && txn->connection->access != QD_ACCESS_REMOVE;

    /* PostgreSQL keeps an updated row locked until the commit, so writers spread over several rows to avoid waiting.
     * Writers that must check a quota all update row 0 instead: its lock makes each see what the previous one added. */
    const bool spreads = context->database->is_shared && !checks_sessions && !checks_bytes;
    const uint64_t shard = spreads ? context->next_totals_shard++ % SHARDS : 0;
    QD_TRY(QD_SQL(txn, err,
                  "INSERT INTO totals (shard, sessions, size) VALUES ($1, $2, $3) "
                  "ON CONFLICT (shard) DO UPDATE SET sessions = totals.sessions + $2, size = totals.size + $3",
                  qd_sql_int((int64_t)shard), qd_sql_int(txn->added_sessions), qd_sql_int(txn->added_bytes)));
    if (!checks_sessions && !checks_bytes)
        return QD_OK;

    uint64_t sessions = 0, bytes = 0;
    QD_TRY(read_totals(txn, &sessions, &bytes, err));
    if (checks_sessions && sessions > quotas->max_sessions) {
        txn->limit = QD_LIMIT_COUNT;
        return qd_fail(err, QD_FULL, NULL,
                       "the store's quota of %" PRIu64 " sessions is full; delete one, or raise --max-sessions",
                       quotas->max_sessions);
    }
    if (checks_bytes && bytes > quotas->max_stored_bytes) {
        txn->limit = QD_LIMIT_BYTES;
        context->stats.stored_bytes = bytes - (uint64_t)txn->added_bytes;
        return qd_fail(err, QD_FULL, NULL,
                       "the store's quota of %" PRIu64 " bytes is too full for this call; delete sessions or weights, "
                       "or raise --max-stored",
                       quotas->max_stored_bytes);
    }
    context->stats.stored_bytes = bytes;
    return QD_OK;
}

static qd_status run_work(qd_txn *txn, const qd_txn_job *job)
{
    QD_TRY(job->work(txn, job->state, job->err));
    QD_TRY(qd_sql_check_unbroken(txn, job->err));
    QD_TRY(qd_txn_leave_session(txn, job->err));
    return update_totals(txn, job->err);
}

void qd_txn_run(qd_txn *txn, qd_txn_job *job)
{
    txn->session = (qd_session_row){0};
    txn->added_sessions = txn->added_bytes = 0;
    txn->needs_sweep = false;
    txn->limit = QD_LIMIT_DISK;
    job->status = run_work(txn, job);
    job->needs_sweep = txn->needs_sweep;
    job->limit = txn->limit;
    job->added_bytes = txn->added_bytes;
}

static qd_status commit(qd_txn *txn, qd_error *err)
{
    const int64_t start_us = qd_clock_us(CLOCK_MONOTONIC);
    QD_TRY(txn->connection->driver->commit(txn->connection, err));
    if (!txn->is_background) {
        txn->context->stats.commits++;
        txn->context->stats.commit_us += (uint64_t)(qd_clock_us(CLOCK_MONOTONIC) - start_us);
    }
    return QD_OK;
}

void qd_txn_end(qd_txn *txn, qd_txn_job *first)
{
    if (first->access == QD_ACCESS_DIRECT)
        return;
    if (first->status == QD_OK)
        first->status = qd_injected_fault(txn, first->err);
    if (first->status == QD_OK && first->access != QD_ACCESS_READ)
        first->status = commit(txn, first->err);
    else
        txn->connection->driver->roll_back(txn->connection);
}
