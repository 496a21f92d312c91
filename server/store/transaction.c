/* The course of a transaction, the same on every database. */
#include "server/store/clock.h"
#include "server/store/internal.h"

enum {
    TIGHT_MS = 60000,     /* How long after a refusal space counts as short. */
    SWEEP_WAIT_MS = 5000, /* How long a write then waits for space that is about to come free. */
};

qd_status qd_txn_begin(qd_txn *txn, const qd_txn_job *first, qd_error *err)
{
    txn->access = first->access;
    txn->is_background = first->is_background;
    txn->is_broken = false;
    txn->sent_bytes = 0;
    QD_TRY(txn->store->database->driver->begin(txn->connection, txn->access, &txn->now_ms, err));
    txn->now_ms += txn->store->skipped_ms;
    return QD_OK;
}

static qd_status run_work(qd_txn *txn, const qd_txn_job *job)
{
    QD_TRY(job->work(txn, job->state, job->err));
    if (txn->is_broken) {
        *job->err = txn->breakage;
        return qd_failure(job->err);
    }
    QD_TRY(qd_leave_session(txn, job->err));
    return qd_update_totals(txn, job->err);
}

void qd_txn_run(qd_txn *txn, qd_txn_job *job)
{
    txn->session = (qd_session_row){0};
    txn->added_sessions = txn->added_bytes = 0;
    txn->leaves_garbage = false;
    job->status = run_work(txn, job);
    job->leaves_garbage = txn->leaves_garbage;
}

qd_status qd_txn_commit(qd_txn *txn, qd_error *err)
{
    qd_store *store = txn->store;
    const qd_driver *driver = store->database->driver;
    if (qd_injected_fault(txn, err) != QD_OK) {
        driver->roll_back(txn->connection);
        return qd_failure(err);
    }
    const int64_t start_us = qd_clock_us(CLOCK_MONOTONIC);
    QD_TRY(driver->commit(txn->connection, err));
    if (!txn->is_background) {
        store->commits++;
        store->commit_us += (uint64_t)(qd_clock_us(CLOCK_MONOTONIC) - start_us);
    }
    return QD_OK;
}

void qd_txn_run_alone(qd_txn *txn, qd_txn_job *job)
{
    if (job->access == QD_ACCESS_DIRECT) {
        job->status = job->work(txn, job->state, job->err);
        return;
    }
    qd_txn_run(txn, job);
    if (job->status == QD_OK && job->access != QD_ACCESS_READ)
        job->status = qd_txn_commit(txn, job->err);
    else
        txn->store->database->driver->roll_back(txn->connection);
}

static qd_status dispatch(qd_store *store, qd_txn_job *job)
{
    const bool has_readers = store->pool.limit > 0;
    if (store->writer.connection && (job->access != QD_ACCESS_READ || !has_readers))
        qd_writer_run(store, job);
    else
        qd_connection_pool_run(store, job);
    return job->status;
}

static qd_status run_for_caller(qd_store *store, qd_access access, qd_store_work work, void *state, qd_error *err)
{
    qd_txn_job job = {.access = access, .work = work, .state = state, .err = err};
    const qd_status status = dispatch(store, &job);
    if (access != QD_ACCESS_READ)
        store->writes++;
    if (status == QD_FULL || status == QD_UNAVAILABLE || status == QD_OUTCOME_UNKNOWN)
        store->failures++;
    if (status == QD_FULL)
        store->tight_until_ms = qd_steady_ms() + TIGHT_MS;
    if (status == QD_FULL || (status == QD_OK && job.leaves_garbage))
        qd_sweeper_wake(store);
    return status;
}

qd_status qd_run_in_background(qd_store *store, qd_access access, qd_store_work work, void *state, qd_error *err)
{
    qd_txn_job job = {.access = access, .is_background = true, .work = work, .state = state, .err = err};
    return dispatch(store, &job);
}

qd_status qd_store_read(qd_store *store, qd_store_work work, void *state, qd_error *err)
{
    return run_for_caller(store, QD_ACCESS_READ, work, state, err);
}

qd_status qd_store_write(qd_store *store, qd_store_work work, void *state, qd_error *err)
{
    /* Whoever deletes something to make room expects the very next write to find it. */
    if (qd_steady_ms() < store->tight_until_ms)
        qd_sweeper_wait(store, SWEEP_WAIT_MS);
    return run_for_caller(store, QD_ACCESS_WRITE, work, state, err);
}

qd_status qd_store_remove(qd_store *store, qd_store_work work, void *state, qd_error *err)
{
    return run_for_caller(store, QD_ACCESS_REMOVE, work, state, err);
}
