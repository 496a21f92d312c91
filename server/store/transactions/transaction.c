#include "server/store/transactions/transaction.h"

#include "api/clock.h"
#include "server/store/transactions/pending_records.h"
#include "server/store/transactions/totals.h"

/* A leader takes no more followers once its transaction has this many jobs, or has written this many bytes. PostgreSQL
 * slows every reader down while some transaction has over 64 savepoints. */
enum { GROUP_JOBS = 64, GROUP_BYTES = 2 << 20 };

qd_status qd_txn_begin(qd_txn *txn, const qd_txn_job *leader, qd_error *err)
{
    txn->connection->access = leader->access;
    txn->connection->uses_reserve = leader->uses_reserve;
    txn->is_background = leader->is_background;
    if (leader->access != QD_ACCESS_DIRECT)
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
                  "UPDATE sessions SET ttl_seconds = $2, expires_ms = $3, calibrators = $4, weights = $5, size = $6, "
                  "receipt_size = $7 WHERE id = $1",
                  qd_sql_int(row.id), qd_sql_int(row.ttl_seconds), qd_sql_int(row.expires_ms),
                  qd_sql_int(row.counts[QD_CALIBRATOR_COUNT]), qd_sql_int(row.counts[QD_WEIGHT_COUNT]),
                  qd_sql_int(row.size), qd_sql_int(row.receipt_size));
}

static qd_status run_work(qd_txn *txn, const qd_txn_job *job)
{
    QD_TRY(job->work(txn, job->state, job->err));
    QD_TRY(qd_sql_check_unbroken(txn, job->err));
    QD_TRY(qd_txn_leave_session(txn, job->err));
    return qd_accept_totals(txn, job->err);
}

static void run_job(qd_txn *txn, qd_txn_job *job)
{
    txn->session = (qd_session_row){0};
    txn->added = (qd_totals){0};
    txn->needs_sweep = false;
    const qd_record_change *last_change = txn->pending.last_change;
    job->status = run_work(txn, job);
    if (job->status != QD_OK)
        qd_undo_pending_records(txn, last_change);
    job->needs_sweep = txn->needs_sweep;
    job->limit = txn->limit;
    job->added_bytes = txn->added.bytes;
    txn->limit = QD_LIMIT_DISK;
}

/* The job's own failure goes in `job->status`. This function fails only if the whole transaction is lost, as SQLite's
 * may be on a full disk. */
static qd_status run_in_savepoint(qd_txn *txn, qd_txn_job *job, qd_error *err)
{
    QD_TRY(qd_run_plain(txn->connection, "SAVEPOINT job", err));
    run_job(txn, job);
    if (job->status != QD_OK && qd_run_plain(txn->connection, "ROLLBACK TO job", err) != QD_OK) {
        QD_TRY(qd_sql_check_unbroken(txn, err));
        return qd_failure(err);
    }
    txn->breakage.status = QD_OK;
    return qd_run_plain(txn->connection, "RELEASE job", err);
}

/* `clock_offset_ms` is the transaction's time less the steady clock's. A follower may have arrived long after the
 * transaction began, and must not judge expiry by that time. */
static qd_status run_followers(qd_txn *txn, qd_txn_job *leader, const qd_followers *followers, int64_t clock_offset_ms)
{
    qd_txn_job *last = leader;
    for (int count = 1; count < GROUP_JOBS && txn->sent_bytes + txn->pending.bytes < GROUP_BYTES; count++) {
        last->next = followers->take(followers->queue);
        if (!last->next)
            break;
        last = last->next;
        txn->now_ms = clock_offset_ms + qd_steady_ms();
        QD_TRY(run_in_savepoint(txn, last, leader->err));
    }
    return QD_OK;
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

static qd_status prepare_commit(qd_txn *txn, qd_txn_job *leader, const qd_followers *followers, int64_t clock_offset_ms)
{
    if (followers && leader->access == QD_ACCESS_WRITE)
        QD_TRY(run_followers(txn, leader, followers, clock_offset_ms));
    QD_TRY(qd_save_pending_records(txn, leader->err));
    QD_TRY(qd_save_totals(txn, leader->err));
    return qd_injected_fault(txn, leader->err);
}

static void run_jobs(qd_txn *txn, qd_txn_job *leader, const qd_followers *followers)
{
    const int64_t clock_offset_ms = txn->now_ms - qd_steady_ms();
    /* The leader needs no savepoint: if it fails, nothing else has run, and the whole transaction is rolled back. */
    run_job(txn, leader);
    if (leader->access == QD_ACCESS_DIRECT)
        return;
    if (leader->status != QD_OK || leader->access == QD_ACCESS_READ) {
        txn->connection->driver->roll_back(txn->connection);
        return;
    }
    qd_status status = prepare_commit(txn, leader, followers, clock_offset_ms);
    if (status == QD_OK)
        status = commit(txn, leader->err);
    else
        txn->connection->driver->roll_back(txn->connection);
    /* If the transaction is lost, every job gets its error. That includes followers that had already been refused,
     * because a refusal may have depended on an earlier job's write, which is now undone. */
    for (qd_txn_job *job = leader; job && status != QD_OK; job = job->next) {
        job->status = status;
        job->limit = txn->limit;
        if (job != leader)
            *job->err = *leader->err;
    }
}

void qd_txn_run(qd_txn *txn, qd_txn_job *leader, const qd_followers *followers)
{
    run_jobs(txn, leader, followers);
    qd_free_pending_records(txn);
}
