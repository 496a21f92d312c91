#include "api/calibration/update.h"

#include "api/calibration/calibrator_locks.h"
#include "api/calibration/describe.h"
#include "core/calibrate/reducer.h"

typedef struct pending_update {
    qd_call *call;
    const qd_update *update;
    qd_value *calibrators; /* The reply's member of that name, or NULL if the update has its own `answer`. */
    qd_calibrator_lock lock;
    /* For an update with a batch: what the prepared work assumes is stored. `assumed` is set only if `exists`. */
    bool exists;
    qd_calibrator_record assumed;
    bool is_outdated; /* The transaction found that assumption wrong, and changed nothing. */
} pending_update;

/* Reduces the update's batch to a summary, unless it has one that fits. If the update has an `answer`, this also
 * builds the reply from a trial merge. `stored` is the calibrator, or NULL if none exists. */
static qd_status prepare(const pending_update *pending, const qd_stored_calibrator *stored, qd_error *err)
{
    qd_call *call = pending->call;
    const qd_update *update = pending->update;
    qd_contribution *item = update->items, planned;
    size_t channels = 0;
    qd_status status = qd_plan_batch(item->name, item->asked, stored, &update->batch->shape, &channels, &planned, err);
    QD_TRY(qd_about_calibrator(item->name, status, err));
    const bool is_reduced = item->summary.batches > 0;
    if (!is_reduced || !qd_batch_fits(item, &planned.reduced_with)) {
        QD_TRY(qd_reduce(&call->context, &planned.reduced_with, update->batch, update->field, &planned.summary, err));
        *item = planned;
    }
    if (!update->answer)
        return QD_OK;
    qd_stored_calibrator merged;
    status = qd_apply_contribution(call->context.arena, item, stored, &merged, err);
    QD_TRY(qd_about_calibrator(item->name, status, err));
    return update->answer(call, &merged, update->state, err);
}

/* Whether preparing again is cheaper than a second transaction: it has few values, and no threshold to search for. */
static bool is_quick(const qd_update *update, const qd_calibrator_record *record)
{
    enum { MOST_VALUES = 4096 };
    const bool may_search = update->answer && (!record || qd_keeps_histogram(&record->stored.settings));
    return qd_tensor_count(update->batch) <= MOST_VALUES && !may_search;
}

/* Checks, inside the transaction, that the prepared work is valid for `record`, which is NULL if none exists. */
static qd_status confirm(pending_update *pending, const qd_calibrator_record *record, qd_error *err)
{
    const qd_update *update = pending->update;
    bool is_valid = !pending->exists;
    if (record && update->answer)
        is_valid = pending->exists && record->version == pending->assumed.version;
    else if (record)
        is_valid = qd_batch_fits(update->items, &record->stored.settings);
    if (is_valid)
        return QD_OK;

    /* Slow work is redone here only if the exclusive lock failed to keep a writer out, which means that the writer is
     * another replica. That replica could overtake this call for ever. Replicas share PostgreSQL, where a transaction
     * delays only the writers of its own session. */
    if (is_quick(update, record) || (record && pending->lock.is_exclusive))
        return prepare(pending, record ? &record->stored : NULL, err);
    pending->is_outdated = true;
    return qd_fail(err, QD_BUSY, NULL, "the calibrator has changed; send the batch again");
}

static qd_status commit_item(pending_update *pending, qd_txn *txn, const qd_contribution *item, qd_error *err)
{
    qd_arena *scratch QD_SCOPED = QD_TRY_NEW(qd_arena_sibling(pending->call->context.arena, err));
    const qd_calibrator_query query = {scratch, pending->update->session, QD_READ_SUMMARY};
    qd_calibrator_record record;
    bool found = false;
    QD_TRY(qd_find_calibrator(txn, &query, item->name, &record, &found, err));
    record.name = item->name;
    if (pending->update->batch)
        QD_TRY(confirm(pending, found ? &record : NULL, err));
    const qd_status status = qd_apply_contribution(scratch, item, found ? &record.stored : NULL, &record.stored, err);
    QD_TRY(qd_about_calibrator(item->name, status, err));
    QD_TRY(qd_store_contribution(txn, scratch, query.session, item, &record, err));
    if (!pending->calibrators)
        return QD_OK;
    return qd_put_progress(pending->call->context.arena, qd_put_object(pending->calibrators, item->name),
                           &record.stored.summary, err);
}

static qd_status commit_items(qd_call *call, qd_txn *txn, const qd_session *session, void *state, qd_error *err)
{
    (void)call, (void)session;
    pending_update *pending = state;
    const qd_update *update = pending->update;
    for (size_t i = 0; i < update->count; i++)
        QD_TRY(commit_item(pending, txn, &update->items[i], err));
    return QD_OK;
}

static qd_status read_calibrator(qd_txn *txn, void *state, qd_error *err)
{
    pending_update *pending = state;
    const qd_calibrator_query query = {pending->call->context.arena, pending->update->session, QD_READ_SUMMARY};
    return qd_find_calibrator(txn, &query, pending->lock.name, &pending->assumed, &pending->exists, err);
}

/* Whether a refusal may be due to the calibrator's settings or state, so that another calibrator might accept the
 * request. */
static bool depends_on_calibrator(qd_status status)
{
    return status == QD_INVALID || status == QD_NOT_FINITE || status == QD_UNUSABLE || status == QD_CONFLICT ||
           status == QD_FROZEN;
}

static qd_status prepare_outside_transaction(pending_update *pending, qd_error *err)
{
    /* Without an `answer` only the calibrator's settings matter, and most requests imply the stored ones. Trying the
     * request's own settings first saves a read of the store. If they lead to a refusal, the stored ones decide. */
    if (!pending->update->answer && !pending->lock.is_exclusive) {
        const qd_status status = prepare(pending, NULL, err);
        if (!depends_on_calibrator(status))
            return status;
    }
    QD_TRY(qd_store_read(pending->call->service->store, read_calibrator, pending, err));
    return prepare(pending, pending->exists ? &pending->assumed.stored : NULL, err);
}

static qd_status try_update(pending_update *pending, qd_error *err)
{
    const qd_update *update = pending->update;
    qd_calibrator_locks *locks = pending->call->service->calibrator_locks;
    /* A call that was overtaken once keeps the other writers out while it prepares again. Otherwise a stream of quick
     * writes could starve it. */
    pending->lock.is_exclusive = pending->is_outdated;
    pending->is_outdated = false;

    if (pending->lock.is_exclusive)
        qd_lock_calibrator(locks, &pending->lock);
    qd_status status = update->batch ? prepare_outside_transaction(pending, err) : QD_OK;
    if (!pending->lock.is_exclusive)
        qd_lock_calibrator(locks, &pending->lock);

    const qd_write write = {QD_WRITE_CREATING, update->session, update->ttl_seconds, commit_items, pending};
    if (status == QD_OK)
        status = qd_call_write(pending->call, &write, err);
    else if (depends_on_calibrator(status))
        status = qd_refuse_unless_retried(pending->call, update->session, err);
    qd_unlock_calibrator(locks, &pending->lock);
    return status;
}

qd_status qd_update_calibrators(qd_call *call, const qd_update *update, qd_error *err)
{
    pending_update pending = {
        .call = call,
        .update = update,
        .lock = {.session = update->session, .name = update->count == 1 ? update->items[0].name : NULL}};
    if (!update->answer) {
        qd_put_text(call->reply, "session", update->session);
        pending.calibrators = qd_put_object(call->reply, "calibrators");
    }
    qd_status status = QD_OK;
    do {
        status = try_update(&pending, err);
    } while (status == QD_BUSY && pending.is_outdated);
    return status;
}

static qd_status refuse(qd_call *call, qd_txn *txn, const qd_session *session, void *state, qd_error *err)
{
    (void)call, (void)txn, (void)session;
    *err = *(const qd_error *)state;
    return qd_failure(err);
}

qd_status qd_refuse_unless_retried(qd_call *call, const char *session, qd_error *err)
{
    qd_error refusal = *err;
    const qd_write write = {.kind = QD_WRITE_EXISTING, .session = session, .work = refuse, .state = &refusal};
    const qd_status status = qd_call_write(call, &write, err);
    if (status != QD_NOT_FOUND)
        return status;
    /* A session that does not exist has no receipts, so the refusal stands. */
    *err = refusal;
    return qd_failure(err);
}
