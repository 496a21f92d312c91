#include "server/store/transactions/transaction.h"

#include "server/store/clock.h"
#include "server/store/transactions/totals.h"

qd_status qd_txn_begin(qd_txn *txn, const qd_txn_job *first, qd_error *err)
{
    if (first->access == QD_ACCESS_DIRECT)
        return QD_OK;
    txn->access = first->access;
    txn->is_background = first->is_background;
    txn->is_broken = false;
    txn->sent_bytes = 0;
    QD_TRY(txn->context->database->driver->begin(txn->connection, txn->access, &txn->now_ms, err));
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

qd_status qd_txn_commit(qd_txn *txn, qd_error *err)
{
    const qd_driver *driver = txn->context->database->driver;
    if (qd_injected_fault(txn, err) != QD_OK) {
        driver->roll_back(txn->connection);
        return qd_failure(err);
    }
    const int64_t start_us = qd_clock_us(CLOCK_MONOTONIC);
    QD_TRY(driver->commit(txn->connection, err));
    if (!txn->is_background) {
        txn->context->commits++;
        txn->context->commit_us += (uint64_t)(qd_clock_us(CLOCK_MONOTONIC) - start_us);
    }
    return QD_OK;
}

void qd_txn_run_and_end(qd_txn *txn, qd_txn_job *job)
{
    if (job->access == QD_ACCESS_DIRECT) {
        job->status = job->work(txn, job->state, job->err);
        return;
    }
    qd_txn_run(txn, job);
    if (job->status == QD_OK && job->access != QD_ACCESS_READ)
        job->status = qd_txn_commit(txn, job->err);
    else
        txn->context->database->driver->roll_back(txn->connection);
}
