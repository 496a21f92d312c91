#include "server/store/transactions/transaction.h"

#include "server/store/clock.h"
#include "server/store/transactions/totals.h"

qd_status qd_txn_begin(qd_txn *txn, const qd_txn_job *first, qd_error *err)
{
    txn->connection->access = first->access;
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

static qd_status run_work(qd_txn *txn, const qd_txn_job *job)
{
    QD_TRY(job->work(txn, job->state, job->err));
    QD_TRY(qd_sql_check_unbroken(txn, job->err));
    QD_TRY(qd_txn_leave_session(txn, job->err));
    return qd_update_totals(txn, job->err);
}

void qd_txn_run(qd_txn *txn, qd_txn_job *job)
{
    txn->session = (qd_session_row){0};
    txn->added_sessions = txn->added_bytes = 0;
    txn->needs_sweep = false;
    job->status = run_work(txn, job);
    job->needs_sweep = txn->needs_sweep;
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
