#include "api/calibration/update.h"

#include "api/calibration/calibrator_locks.h"
#include "api/calibration/describe.h"
#include "api/moments/batch.h"
#include "core/calibrate/reducer.h"

/* The most tries that an update with moments makes while other writers keep changing the calibrator first. After that
 * the client is asked to retry. */
enum { MOST_MOMENTS_TRIES = 16 };

typedef struct pending_update {
    qd_call *call;
    const qd_update *update;
    qd_value *calibrators; /* The reply's member of that name, or NULL if the update has its own `answer`. */
    qd_calibrator_lock lock;
    /* For an update with a batch: the calibrator as it was read before the transaction. Its `version` is 0 if it was
     * missing or was not read. */
    qd_calibrator_record assumed;
    bool is_outdated; /* The transaction found the prepared work out of date, and changed nothing. */
} pending_update;

static qd_status sum_batch(qd_call *call, const qd_tensor *batch, qd_stored_moments *out, qd_error *err)
{
    qd_moments_batches *batches = QD_TRY_NEW(qd_arena_alloc(call->context.arena, 1, sizeof *batches, err));
    /* Summing does not wait for a work slot here. This call may hold the calibrator's lock, and the calls that have the
     * slots may be waiting for that lock. */
    *batches = (qd_moments_batches){.call = call};
    QD_TRY(qd_moments_batch_begin(batches, &batch->shape, err));
    QD_TRY(qd_moments_batch_add(batches, qd_whole_piece(batch), err));
    return qd_moments_batch_end(batches, out, err);
}

/* Reduces the update's batch to a summary, unless an earlier try made one that suits the calibrator's settings. If the
 * update has an `answer`, this also builds the reply from a trial merge. `stored` is the calibrator, or NULL if none is
 * known to exist. */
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
        if (qd_summary_rows(&planned.summary) > 0)
            QD_TRY(qd_about_calibrator(item->name, sum_batch(call, update->batch, &planned.moments, err), err));
        *item = planned;
    }
    if (!update->answer)
        return QD_OK;
    qd_stored_calibrator merged;
    status = qd_apply_contribution(call->context.arena, item, stored, &merged, err);
    QD_TRY(qd_about_calibrator(item->name, status, err));
    return update->answer(call, &merged, update->state, err);
}

/* Whether preparing again inside the transaction is cheaper than a second transaction. It is if the batch has few
 * values, and the reply needs no search of a histogram. */
static bool is_quick(const qd_update *update, const qd_calibrator_record *record)
{
    enum { MOST_VALUES = 4096 };
    const bool may_search = update->answer && (!record || qd_keeps_histogram(&record->stored.settings));
    return qd_tensor_count(update->batch) <= MOST_VALUES && !may_search;
}

static qd_status give_up(pending_update *pending, qd_error *err)
{
    pending->is_outdated = true;
    return qd_fail(err, QD_BUSY, NULL, "other calls keep changing the calibrator; send the batch again");
}

/* Checks, inside the transaction, that the prepared work is valid for `record`, which is NULL if none exists. If it is
 * not, this either prepares again or gives the transaction up. */
static qd_status confirm(pending_update *pending, const qd_calibrator_record *record, qd_error *err)
{
    const qd_update *update = pending->update;
    bool is_valid = pending->assumed.version == 0;
    if (record && update->answer)
        is_valid = record->version == pending->assumed.version;
    else if (record)
        is_valid = qd_batch_fits(update->items, &record->stored.settings);
    if (is_valid)
        return QD_OK;

    const qd_calibration_method asked = (qd_calibration_method)update->items->asked->method.method.value;
    if (qd_methods[record ? record->stored.settings.method : asked].keeps == QD_KEEPS_MOMENTS)
        return give_up(pending, err);
    /* Work that is not quick is redone inside the transaction only if the calibrator changed although this call holds
     * its exclusive lock. The writer is then most likely another replica, which could win every new try too. Replicas
     * share PostgreSQL, where a long transaction delays only the writers of its own session. */
    if (is_quick(update, record) || (record && pending->lock.is_exclusive))
        return prepare(pending, record ? &record->stored : NULL, err);
    return give_up(pending, err);
}

/* Merges `item` into `record`, in memory. */
static qd_status merge_item(pending_update *pending, qd_arena *arena, const qd_contribution *item,
                            qd_calibrator_record *record, qd_error *err)
{
    const qd_stored_calibrator *stored = qd_calibrator_if_found(record);
    if (pending->update->batch)
        QD_TRY(confirm(pending, stored ? record : NULL, err));
    QD_TRY(qd_about_calibrator(item->name, qd_apply_contribution(arena, item, stored, &record->stored, err), err));
    if (item->moments.blob != 0 && qd_keeps_moments(&record->stored.settings)) {
        if (record->blob != item->base_blob)
            return give_up(pending, err);
        record->blob = item->sum.blob;
    }
    if (!pending->calibrators)
        return QD_OK;
    return qd_put_progress(pending->call->context.arena, qd_put_object(pending->calibrators, item->name),
                           &record->stored.summary, err);
}

/* Some of an update's items, whose calibrators are read a slice at a time. */
typedef struct update_part {
    pending_update *pending;
    const qd_contribution *items;
} update_part;

static qd_status commit_slice(qd_txn *txn, qd_arena *scratch, qd_calibrator_record *records, size_t first, size_t count,
                              void *state, qd_error *err)
{
    const update_part *part = state;
    const qd_contribution *items = part->items + first;
    for (size_t i = 0; i < count; i++)
        QD_TRY(merge_item(part->pending, scratch, &items[i], &records[i], err));
    return qd_store_contributions(txn, scratch, part->pending->update->session, items, records, count, err);
}

/* How many of `items` make a part. A slice is bounded by what is stored, so this bounds what the call adds to it. */
static size_t part_length(const qd_contribution *items, size_t count)
{
    enum { MOST_ITEMS = 1024, ENOUGH_VALUES = 1 << 20 };
    size_t length = 0;
    for (size_t values = 0; length < qd_min_size(count, MOST_ITEMS) && values < ENOUGH_VALUES; length++)
        values += qd_summary_groups(&items[length].summary) + items[length].summary.histogram.buckets;
    return length;
}

static qd_status commit_items(qd_call *call, qd_txn *txn, const qd_session *session, void *state, qd_error *err)
{
    pending_update *pending = state;
    const qd_update *update = pending->update;
    qd_arena *arena = call->context.arena;
    const char **names = QD_TRY_NEW(qd_arena_alloc(arena, update->count, sizeof *names, err));
    for (size_t i = 0; i < update->count; i++)
        names[i] = update->items[i].name;
    for (size_t done = 0, length = 0; done < update->count; done += length) {
        update_part part = {pending, update->items + done};
        length = part_length(part.items, update->count - done);
        QD_TRY(qd_for_each_slice(txn, arena, session->id, names + done, length, commit_slice, &part, err));
    }
    return QD_OK;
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
    pending->assumed.name = pending->update->items->name;
    QD_TRY(
        qd_read_named_calibrators(pending->call, pending->update->session, QD_READ_SUMMARY, &pending->assumed, 1, err));
    return prepare(pending, qd_calibrator_if_found(&pending->assumed), err);
}

static bool has_moments(const qd_update *update)
{
    for (size_t i = 0; i < update->count; i++)
        if (update->items[i].moments.blob != 0)
            return true;
    return false;
}

static qd_status add_to_stored_moments(const pending_update *pending, qd_arena *arena, qd_lease *lease,
                                       qd_blob_writer *blobs, qd_contribution *item, qd_error *err)
{
    item->base_blob = 0;
    item->sum = item->moments;
    qd_calibrator_record record;
    qd_status status = qd_lease_calibrator(lease, arena, pending->update->session, item->name, &record, err);
    if (status == QD_NOT_FOUND || (status == QD_OK && record.blob == 0))
        return QD_OK;
    QD_TRY(status);
    item->base_blob = record.blob;
    const qd_stored_moments base = {record.stored.summary.inputs, record.blob};
    /* This merge is only a trial. It refuses a frozen calibrator, or a different number of inputs, before the two blobs
     * are read and added. */
    status = qd_apply_contribution(arena, item, &record.stored, &record.stored, err);
    if (status == QD_OK)
        status = qd_moments_add(pending->call, blobs, base, item->moments, &item->sum, err);
    return qd_about_calibrator(item->name, status, err);
}

/* Adds each item's moments to its calibrator's. The new blobs are leased until `arena` is freed. */
static qd_status add_all_moments(const pending_update *pending, qd_arena *arena, qd_error *err)
{
    const qd_update *update = pending->update;
    qd_store *store = pending->call->service->store;
    qd_lease *lease;
    qd_blob_writer *blobs;
    QD_TRY(qd_lease_in_arena(arena, store, &lease, err));
    QD_TRY(qd_blob_writer_new(arena, store, &blobs, err));
    for (size_t i = 0; i < update->count; i++)
        if (update->items[i].moments.blob != 0)
            QD_TRY(add_to_stored_moments(pending, arena, lease, blobs, &update->items[i], err));
    return QD_OK;
}

static qd_status commit(pending_update *pending, qd_error *err)
{
    const qd_update *update = pending->update;
    const qd_write write = {QD_WRITE_CREATING, update->session, update->ttl_seconds, commit_items, pending};
    return qd_call_write(pending->call, &write, err);
}

static qd_status commit_with_moments(pending_update *pending, qd_error *err)
{
    /* qd_call_write would also answer a retry from its receipt, but only after the moments had been added in vain. */
    bool is_answered = false;
    QD_TRY(qd_call_replay(pending->call, pending->update->session, &is_answered, err));
    if (is_answered)
        return QD_OK;
    qd_arena *sums QD_SCOPED = QD_TRY_NEW(qd_arena_sibling(pending->call->context.arena, err));
    if (add_all_moments(pending, sums, err) != QD_OK)
        return qd_call_refuse_unless_retried(pending->call, pending->update->session, err);
    return commit(pending, err);
}

static qd_status try_update(pending_update *pending, qd_error *err)
{
    const qd_update *update = pending->update;
    qd_calibrator_locks *locks = pending->call->service->calibrator_locks;
    /* If another writer made the previous try out of date, this try takes the exclusive lock before it prepares.
     * Otherwise a stream of quick writes could starve it. */
    const bool locks_first = pending->lock.is_exclusive = pending->is_outdated;
    pending->is_outdated = false;

    if (locks_first)
        qd_lock_calibrator(locks, &pending->lock);
    qd_status status = update->batch ? prepare_outside_transaction(pending, err) : QD_OK;
    const bool adds_moments = status == QD_OK && has_moments(update);
    if (!locks_first) {
        /* Adding moments takes the exclusive lock. If several calls added to the same stored moments at once, only one
         * could commit its sum. */
        pending->lock.is_exclusive = adds_moments;
        qd_lock_calibrator(locks, &pending->lock);
    }
    if (status == QD_OK)
        status = adds_moments ? commit_with_moments(pending, err) : commit(pending, err);
    else if (depends_on_calibrator(status) || status == QD_FULL)
        status = qd_call_refuse_unless_retried(pending->call, update->session, err);
    qd_unlock_calibrator(locks, &pending->lock);
    return status;
}

qd_status qd_update_calibrators(qd_call *call, const qd_update *update, qd_error *err)
{
    /* If the items do not fit in `names`, the call locks all of the session's calibrators, since comparing so many
     * names would cost more than it saves. */
    const char *names[64];
    const size_t name_count = update->count <= QD_COUNT(names) ? update->count : 0;
    for (size_t i = 0; i < name_count; i++)
        names[i] = update->items[i].name;
    const qd_calibrator_lock lock = {.session = update->session, .names = names, .name_count = name_count};
    pending_update pending = {.call = call, .update = update, .lock = lock};
    for (int tries = 1;; tries++) {
        if (!update->answer) {
            qd_put_text(call->reply, "session", update->session);
            pending.calibrators = qd_put_object(call->reply, "calibrators");
        }
        const qd_status status = try_update(&pending, err);
        if (status != QD_BUSY || !pending.is_outdated || (tries == MOST_MOMENTS_TRIES && has_moments(update)))
            return status;
        /* An update's own `answer` decides whether its reply still holds. Any other reply already lists the items that
         * came before the outdated one, so it is begun again. */
        if (!update->answer) {
            QD_TRY(qd_value_check(call->reply, err));
            QD_TRY(qd_call_restart_reply(call, err));
        }
    }
}
