#include "server/store/tables/leases.h"

#include "server/store/queues/dispatch.h"
#include "server/store/tables/blobs.h"
#include "server/store/tables/sessions.h"

enum { LEASE_MS = 60000, RENEW_MS = 5000 };

/* Other threads only add leases at the front of the store's list, and only the sweeper unlinks and frees them. The
 * sweeper can therefore walk the list without the mutex. */
struct qd_lease {
    qd_store *store;
    LIST_ENTRY(qd_lease) link;
    _Atomic int64_t id; /* The id is 0 until the lease gets its first blob. */
    _Atomic bool is_ended;
    int64_t renewed_ms;
};

static int64_t lease_end(const qd_txn *txn)
{
    return txn->context->database->is_shared ? txn->now_ms + LEASE_MS : INT64_MAX;
}

qd_status qd_store_begin_lease(qd_store *store, qd_lease **out, qd_error *err)
{
    qd_lease *lease = malloc(sizeof *lease);
    if (!lease)
        return qd_store_out_of_memory(err);
    *lease = (qd_lease){.store = store, .renewed_ms = qd_local_time_ms(&store->context)};
    QD_HOLD(&store->leases_mutex);
    LIST_INSERT_HEAD(&store->leases, lease, link);
    *out = lease;
    return QD_OK;
}

void qd_store_end_lease(qd_lease *lease)
{
    if (!lease)
        return;
    qd_store *store = lease->store;
    const bool has_blobs = lease->id != 0;
    lease->is_ended = true; /* From here on, the sweeper may free the lease. */
    if (has_blobs)
        qd_request_sweep(&store->context.sweeps);
}

static qd_status assign_id(qd_txn *txn, qd_lease *lease, qd_error *err)
{
    int64_t id = lease->id;
    if (id == 0)
        QD_TRY(qd_sql_new_ids(txn, &id, 1, err));
    lease->id = id;
    return QD_OK;
}

static qd_status lease_blob(qd_txn *txn, qd_lease *lease, int64_t blob, qd_error *err)
{
    QD_TRY(assign_id(txn, lease, err));
    return QD_SQL(txn, err, "INSERT INTO holds (blob, hold, expires_ms) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
                  qd_sql_int(blob), qd_sql_int(lease->id), qd_sql_int(lease_end(txn)));
}

qd_status qd_store_create_blob(qd_txn *txn, qd_lease *lease, int64_t *blob, qd_error *err)
{
    QD_TRY(qd_insert_blob(txn, blob, err));
    return lease_blob(txn, lease, *blob, err);
}

typedef struct listing {
    qd_lease *lease;
    qd_arena *arena;
    qd_record_kind kind;
    const char *session;
    const char *name; /* NULL lists every record of the kind. With a name, `records` must have room for one record. */
    bool with_state;
    qd_record *records;
    size_t count;
} listing;

static qd_status read_records(qd_txn *txn, void *state, qd_error *err)
{
    listing *list = state;
    QD_TRY(qd_store_use_session(txn, list->session, err));
    if (list->name)
        return qd_store_get_record(txn, list->arena, list->kind, list->session, list->name, list->with_state,
                                   list->records, err);
    return qd_store_list_records(txn, list->arena, list->kind, list->session, list->with_state, &list->records,
                                 &list->count, err);
}

/* The session's lock keeps its records from being replaced or deleted until the lease is committed. A sweeper that
 * later finds one of their blobs without a record is therefore sure to see the lease too. */
static qd_status read_and_lease(qd_txn *txn, void *state, qd_error *err)
{
    const listing *list = state;
    QD_TRY(qd_enter_session(txn, list->session, true, err));
    QD_TRY(read_records(txn, state, err));
    if (list->name)
        return list->records->blob != 0 ? lease_blob(txn, list->lease, list->records->blob, err) : QD_OK;
    QD_TRY(assign_id(txn, list->lease, err));
    return QD_SQL(txn, err,
                  "INSERT INTO holds (blob, hold, expires_ms) SELECT blob, $3, $4 FROM records "
                  "WHERE session = $1 AND kind = $2 AND blob <> 0 ON CONFLICT DO NOTHING",
                  qd_sql_int(txn->session.id), qd_sql_int(list->kind), qd_sql_int(list->lease->id),
                  qd_sql_int(lease_end(txn)));
}

static qd_status lease_listed(listing *list, qd_error *err)
{
    const qd_status status = qd_store_remove(list->lease->store, list->session, read_and_lease, list, err);
    /* Reading must work on a full disk, so if the lease cannot be stored, the caller reads without one. At worst the
     * caller then finds a chunk missing. It cannot get wrong data, because a blob's id is never used again. */
    if (status == QD_FULL || status == QD_OUTCOME_UNKNOWN)
        return qd_store_read(list->lease->store, read_records, list, err);
    return status;
}

qd_status qd_store_lease_records(qd_lease *lease, qd_arena *arena, qd_record_kind kind, const char *session,
                                 bool with_state, qd_record **out, size_t *count, qd_error *err)
{
    listing list = {lease, arena, kind, session, .with_state = with_state};
    QD_TRY(lease_listed(&list, err));
    *out = list.records;
    *count = list.count;
    return QD_OK;
}

qd_status qd_store_lease_record(qd_lease *lease, qd_arena *arena, qd_record_kind kind, const char *session,
                                const char *name, bool with_state, qd_record *out, qd_error *err)
{
    return lease_listed(&(listing){lease, arena, kind, session, name, with_state, out, 1}, err);
}

static qd_status save_lease(qd_txn *txn, void *state, qd_error *err)
{
    const qd_lease *lease = state;
    if (lease->is_ended)
        return QD_SQL(txn, err, "DELETE FROM holds WHERE hold = $1", qd_sql_int(lease->id));
    return QD_SQL(txn, err, "UPDATE holds SET expires_ms = $2 WHERE hold = $1", qd_sql_int(lease->id),
                  qd_sql_int(lease_end(txn)));
}

static void discard(qd_store *store, qd_lease *lease)
{
    QD_HOLD(&store->leases_mutex);
    LIST_REMOVE(lease, link);
    free(lease);
}

static qd_status release_or_renew(qd_store *store, qd_lease *lease, qd_error *err)
{
    const bool is_ended = lease->is_ended; /* Read once, since the lease may end at any moment. */
    const int64_t now_ms = qd_local_time_ms(&store->context);
    const bool is_due = store->context.database->is_shared && now_ms - lease->renewed_ms >= RENEW_MS;
    if (lease->id != 0 && (is_ended || is_due)) {
        QD_TRY(qd_run_in_background(store, QD_ACCESS_REMOVE, save_lease, lease, err));
        lease->renewed_ms = now_ms;
    }
    if (is_ended)
        discard(store, lease);
    return QD_OK;
}

qd_status qd_update_leases(qd_store *store, qd_error *err)
{
    pthread_mutex_lock(&store->leases_mutex);
    qd_lease *lease = LIST_FIRST(&store->leases);
    pthread_mutex_unlock(&store->leases_mutex);
    while (lease) {
        qd_lease *next = LIST_NEXT(lease, link);
        /* QD_FULL is ignored, because the sweep that follows this function is what frees the disk. */
        const qd_status status = release_or_renew(store, lease, err);
        if (status != QD_OK && status != QD_FULL)
            return status;
        lease = next;
    }
    return QD_OK;
}

void qd_free_leases(qd_store *store)
{
    while (LIST_FIRST(&store->leases))
        discard(store, LIST_FIRST(&store->leases));
}
