#include "server/store/queues/dispatch.h"

#include <inttypes.h>

enum { SWEEP_WAIT_MS = 5000 };

static qd_status dispatch(qd_store *store, qd_txn_job *job)
{
    const bool has_readers = store->pool.limit > 0;
    if (store->writer.connection && (job->access != QD_ACCESS_READ || !has_readers))
        qd_writer_run(&store->writer, job);
    else if (job->session)
        qd_session_queue_run(&store->session_queue, job);
    else
        qd_connection_pool_run(&store->pool, job, NULL);
    return job->status;
}

/* Receipts are the one thing in a store that no client has asked it to keep by name, so a refusal points to them. */
static void mention_receipts(const qd_store *store, qd_error *err)
{
    const uint64_t bytes = store->context.stats.receipt_bytes;
    if (bytes > 0)
        qd_set_error(err, QD_FULL, NULL,
                     "%s. Receipts for Idempotency-Key take %" PRIu64 " of the %" PRIu64 " stored bytes; new ones are "
                     "smaller with the header 'Idempotency-Keep: fact', and go sooner with a lower --receipt-ttl",
                     err->detail, bytes, (uint64_t)store->context.stats.stored_bytes);
}

static qd_status run_for_caller(qd_store *store, qd_txn_job job)
{
    const qd_status status = dispatch(store, &job);
    if (job.access != QD_ACCESS_READ)
        store->context.stats.writes++;
    if (status == QD_FULL || status == QD_UNAVAILABLE || status == QD_OUTCOME_UNKNOWN)
        store->context.stats.failures++;
    if (status == QD_FULL)
        qd_note_refusal(&store->context.shortage, job.limit, job.added_bytes);
    if (status == QD_FULL && job.limit != QD_LIMIT_COUNT)
        mention_receipts(store, job.err);
    if (status == QD_OK && job.added_bytes > 0)
        store->context.shortage.disk_room -= job.added_bytes;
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

bool qd_is_short_of_room(const qd_store *store)
{
    const qd_txn_context *context = &store->context;
    const uint64_t quota = context->options.max_stored_bytes, stored = context->stats.stored_bytes;
    return qd_lacks_room(&context->shortage, stored < quota ? (int64_t)qd_min_size(quota - stored, INT64_MAX) : 0);
}

static bool has_room(const void *store)
{
    return !qd_is_short_of_room(store);
}

qd_status qd_store_write(qd_store *store, const char *session, qd_store_work work, void *state, qd_error *err)
{
    /* If a sweep makes no room in this long, the writes that follow do not wait for it again. */
    if (qd_is_short_of_room(store) && !qd_await_sweep(&store->context.sweeps, SWEEP_WAIT_MS, has_room, store))
        qd_forget_shortage(&store->context.shortage);
    return run_for_caller(store, (qd_txn_job){QD_ACCESS_WRITE, session, .work = work, .state = state, .err = err});
}

qd_status qd_store_remove(qd_store *store, const char *session, qd_store_work work, void *state, qd_error *err)
{
    return run_for_caller(store, (qd_txn_job){QD_ACCESS_REMOVE, session, .work = work, .state = state, .err = err});
}

qd_status qd_store_remove_again(qd_store *store, const char *session, qd_store_work work, void *state, qd_error *err)
{
    return run_for_caller(
        store, (qd_txn_job){QD_ACCESS_REMOVE, session, .uses_reserve = true, .work = work, .state = state, .err = err});
}
