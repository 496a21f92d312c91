/* A hold is a row in `holds` for each blob that it keeps. On a shared database the rows are leases, which the sweeper
 * renews, so that those of a dead process run out. */
#include <stdlib.h>

#include "server/store/clock.h"
#include "server/store/internal.h"

enum { LEASE_MS = 60000, RENEW_MS = 5000 };

/* Only the sweeper unlinks and frees one, so it can walk the list while new ones are put in front. */
struct qd_lease {
    qd_store *store;
    qd_lease *next;
    _Atomic int64_t id; /* 0 until it keeps something. */
    _Atomic bool is_ended;
    int64_t renewed_ms;
};

static int64_t local_time_ms(const qd_store *store)
{
    return qd_steady_ms() + store->skipped_ms;
}

static int64_t lease_end(const qd_txn *txn)
{
    return txn->store->database->is_shared ? txn->now_ms + LEASE_MS : INT64_MAX;
}

qd_status qd_store_begin_lease(qd_store *store, qd_lease **out, qd_error *err)
{
    qd_lease *hold = malloc(sizeof *hold);
    if (!hold)
        return qd_store_out_of_memory(err);
    pthread_mutex_lock(&store->holds.mutex);
    *hold = (qd_lease){.store = store, .next = store->holds.first, .renewed_ms = local_time_ms(store)};
    store->holds.first = hold;
    pthread_mutex_unlock(&store->holds.mutex);
    *out = hold;
    return QD_OK;
}

void qd_store_end_lease(qd_lease *hold)
{
    if (!hold)
        return;
    qd_store *store = hold->store;
    const bool kept_something = hold->id != 0;
    hold->is_ended = true;
    if (kept_something)
        qd_sweeper_wake(store);
}

static qd_status name_hold(qd_txn *txn, qd_lease *hold, qd_error *err)
{
    int64_t id = hold->id;
    if (id == 0)
        QD_TRY(qd_sql_new_id(txn, &id, err));
    hold->id = id;
    return QD_OK;
}

qd_status qd_lease_blob(qd_txn *txn, qd_lease *hold, int64_t blob, qd_error *err)
{
    QD_TRY(name_hold(txn, hold, err));
    return QD_SQL(txn, err, "INSERT INTO holds (blob, hold, expires_ms) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
                  qd_sql_int(blob), qd_sql_int(hold->id), qd_sql_int(lease_end(txn)));
}

typedef struct listing {
    qd_lease *hold;
    qd_arena *arena;
    const char *session;
    const char *name; /* NULL for all. If set, `records` has room for one. */
    qd_record *records;
    size_t count;
} listing;

static qd_status list_weights(qd_txn *txn, void *state, qd_error *err)
{
    listing *list = state;
    QD_TRY(qd_store_use_session(txn, list->session, err));
    if (list->name)
        return qd_store_get_record(txn, list->arena, QD_RECORD_WEIGHT, list->session, list->name, false, list->records,
                                   err);
    return qd_store_list_records(txn, list->arena, QD_RECORD_WEIGHT, list->session, false, &list->records, &list->count,
                                 err);
}

/* While the session is locked no blob can come loose, so any sweeper that later finds one loose sees the hold too. */
static qd_status list_and_hold_weights(qd_txn *txn, void *state, qd_error *err)
{
    const listing *list = state;
    QD_TRY(qd_enter_session(txn, list->session, true, err));
    QD_TRY(list_weights(txn, state, err));
    if (list->name)
        return qd_lease_blob(txn, list->hold, list->records->blob, err);
    QD_TRY(name_hold(txn, list->hold, err));
    return QD_SQL(txn, err,
                  "INSERT INTO holds (blob, hold, expires_ms) SELECT blob, $3, $4 FROM records "
                  "WHERE session = $1 AND kind = $2 ON CONFLICT DO NOTHING",
                  qd_sql_int(txn->session.id), qd_sql_int(QD_RECORD_WEIGHT), qd_sql_int(list->hold->id),
                  qd_sql_int(lease_end(txn)));
}

static qd_status hold_listed(listing *list, qd_error *err)
{
    const qd_status status = qd_store_remove(list->hold->store, list_and_hold_weights, list, err);
    /* With no room for a lease, go without. At worst a chunk is then missing: it can never be another's. */
    if (status == QD_FULL || status == QD_OUTCOME_UNKNOWN)
        return qd_store_read(list->hold->store, list_weights, list, err);
    return status;
}

qd_status qd_store_lease_weights(qd_lease *hold, qd_arena *arena, const char *session, qd_record **out, size_t *count,
                                 qd_error *err)
{
    listing list = {.hold = hold, .arena = arena, .session = session};
    QD_TRY(hold_listed(&list, err));
    *out = list.records;
    *count = list.count;
    return QD_OK;
}

qd_status qd_store_lease_weight(qd_lease *hold, qd_arena *arena, const char *session, const char *name, qd_record *out,
                                qd_error *err)
{
    return hold_listed(&(listing){hold, arena, session, name, out, 1}, err);
}

static qd_status release(qd_txn *txn, void *state, qd_error *err)
{
    const qd_lease *hold = state;
    return QD_SQL(txn, err, "DELETE FROM holds WHERE hold = $1", qd_sql_int(hold->id));
}

static qd_status renew(qd_txn *txn, void *state, qd_error *err)
{
    const qd_lease *hold = state;
    return QD_SQL(txn, err, "UPDATE holds SET expires_ms = $2 WHERE hold = $1", qd_sql_int(hold->id),
                  qd_sql_int(lease_end(txn)));
}

static void discard(qd_leases *holds, qd_lease *hold)
{
    pthread_mutex_lock(&holds->mutex);
    qd_lease **link = &holds->first;
    while (*link != hold)
        link = &(*link)->next;
    *link = hold->next;
    pthread_mutex_unlock(&holds->mutex);
    free(hold);
}

static qd_status tend(qd_store *store, qd_lease *hold, qd_error *err)
{
    if (hold->is_ended) {
        if (hold->id != 0)
            QD_TRY(qd_run_in_background(store, QD_ACCESS_REMOVE, release, hold, err));
        discard(&store->holds, hold);
        return QD_OK;
    }
    const int64_t now_ms = local_time_ms(store);
    if (store->database->is_shared && hold->id != 0 && now_ms - hold->renewed_ms >= RENEW_MS) {
        QD_TRY(qd_run_in_background(store, QD_ACCESS_REMOVE, renew, hold, err));
        hold->renewed_ms = now_ms;
    }
    return QD_OK;
}

qd_status qd_renew_leases(qd_store *store, qd_error *err)
{
    pthread_mutex_lock(&store->holds.mutex);
    qd_lease *hold = store->holds.first;
    pthread_mutex_unlock(&store->holds.mutex);
    while (hold) {
        qd_lease *next = hold->next;
        /* A full disk must not stop the sweep that would free it. */
        const qd_status status = tend(store, hold, err);
        if (status != QD_OK && status != QD_FULL)
            return status;
        hold = next;
    }
    return QD_OK;
}

void qd_free_leases(qd_store *store)
{
    while (store->holds.first)
        discard(&store->holds, store->holds.first);
}
