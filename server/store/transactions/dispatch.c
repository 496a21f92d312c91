#include "server/store/transactions/dispatch.h"

#include "api/clock.h"

enum {
    SHORT_OF_SPACE_MS = 60000, /* The store counts as short of space for this long after it has answered QD_FULL. */
    SWEEP_WAIT_MS = 5000,      /* While the store is short of space, a write waits this long at most for a sweep. */
};

static qd_status dispatch(qd_store *store, qd_txn_job *job)
{
    const bool has_readers = store->pool.limit > 0;
    if (store->writer.connection && (job->access != QD_ACCESS_READ || !has_readers))
        qd_writer_run(&store->writer, job);
    else
        qd_connection_pool_run(&store->pool, job);
    return job->status;
}

static qd_status run_for_caller(qd_store *store, qd_txn_job job)
{
    const qd_status status = dispatch(store, &job);
    if (job.access != QD_ACCESS_READ)
        store->context.stats.writes++;
    if (status == QD_FULL || status == QD_UNAVAILABLE || status == QD_OUTCOME_UNKNOWN)
        store->context.stats.failures++;
    if (status == QD_FULL)
        store->short_of_space_until_ms = qd_steady_ms() + SHORT_OF_SPACE_MS;
    if (status == QD_FULL || (status == QD_OK && job.needs_sweep))
        qd_request_sweep(&store->context.sweeps);
    return status;
}

qd_status qd_run_in_background(qd_store *store, qd_access access, qd_store_work work, void *state, qd_error *err)
{
    qd_txn_job job = {.access = access, .is_background = true, .work = work, .state = state, .err = err};
    return dispatch(store, &job);
}

qd_status qd_store_read(qd_store *store, qd_store_work work, void *state, qd_error *err)
{
    return run_for_caller(store, (qd_txn_job){QD_ACCESS_READ, .work = work, .state = state, .err = err});
}

qd_status qd_store_write(qd_store *store, qd_store_work work, void *state, qd_error *err)
{
    /* A client that deletes something to make room expects its next write to fit, but only the sweep frees the disk. */
    if (qd_steady_ms() < store->short_of_space_until_ms)
        qd_await_sweep(&store->context.sweeps, SWEEP_WAIT_MS);
    return run_for_caller(store, (qd_txn_job){QD_ACCESS_WRITE, .work = work, .state = state, .err = err});
}

qd_status qd_store_remove(qd_store *store, qd_store_work work, void *state, qd_error *err)
{
    return run_for_caller(store, (qd_txn_job){QD_ACCESS_REMOVE, .work = work, .state = state, .err = err});
}

qd_status qd_store_remove_again(qd_store *store, qd_store_work work, void *state, qd_error *err)
{
    return run_for_caller(
        store, (qd_txn_job){QD_ACCESS_REMOVE, .uses_reserve = true, .work = work, .state = state, .err = err});
}
