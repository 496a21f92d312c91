#include "server/store/sweeper.h"

#include "api/clock.h"
#include "server/store/queues/dispatch.h"
#include "server/store/tables/blobs.h"
#include "server/store/tables/leases.h"
#include "server/store/tables/sessions.h"
#include "server/store/tables/visited_sessions.h"
#include "server/store/transactions/totals.h"

enum {
    STEP_ROWS = 64,
    /* This often during a long sweep, leases are renewed and the times of sessions' last reads are saved, so that
     * nothing in use expires. */
    RENEW_EVERY_MS = 250,
};

/* A sweep works in steps of one transaction each. A step has a budget: roughly, the bytes that its deletions may make
 * the database write. These constants are what a deletion costs from that budget. */
enum {
    /* Deleting a chunk rewrites only the page that has its row. Its other pages are freed without being written. */
    CHUNK_COST_LIMIT = 16384,
    CHUNK_COST_OVERHEAD = 64,
    ROW_COST = 4096,
};

typedef struct sweep {
    int64_t step_rows;    /* A step's budget, in units of ROW_COST. A step that finds the disk full halves it. */
    int64_t budget;       /* What the current step may still spend. */
    uint64_t swept_bytes; /* The size of the chunks deleted since the driver last reclaimed space. */
    bool has_more;        /* Another step may find more to do. */
} sweep;

typedef struct id_list {
    int64_t ids[STEP_ROWS];
    size_t count;
} id_list;

static qd_sql_argument rows_left(const sweep *current)
{
    return qd_sql_int(current->budget > ROW_COST ? current->budget / ROW_COST : 1);
}

/* Reads the first column of each row that the last statement gives, until the list is full. */
static qd_status read_ids(qd_txn *txn, id_list *out, qd_error *err)
{
    for (out->count = 0; qd_sql_has_row(txn) && out->count < QD_COUNT(out->ids); out->count++) {
        out->ids[out->count] = qd_column_int(txn, 0);
        QD_TRY(qd_sql_next_row(txn, err));
    }
    return QD_OK;
}

/* On PostgreSQL, waits until no other replica's sweeper is in a transaction. Sweepers lock several sessions at a time,
 * so two of them could deadlock. */
static qd_status exclude_other_sweepers(qd_txn *txn, qd_error *err)
{
    if (!txn->context->database->is_shared)
        return QD_OK;
    return QD_SQL_PLAIN(txn, err, "SELECT pg_advisory_xact_lock(1903064164, 2)");
}

static qd_status delete_if_expired(qd_txn *txn, sweep *current, int64_t session, qd_error *err)
{
    current->budget -= ROW_COST;
    QD_TRY(qd_enter_session_by_id(txn, session, err));
    const int64_t expires_ms = txn->session.expires_ms;
    return expires_ms != 0 && expires_ms <= txn->now_ms ? qd_mark_session_deleted(txn, err) : QD_OK;
}

static qd_status remove_records(qd_txn *txn, sweep *current, int64_t session, qd_error *err)
{
    id_list blobs;
    QD_TRY(QD_SQL(txn, err,
                  "DELETE FROM records WHERE (session, kind, name) IN "
                  "(SELECT session, kind, name FROM records WHERE session = $1 ORDER BY kind, name LIMIT $2) "
                  "RETURNING blob",
                  qd_sql_int(session), rows_left(current)));
    QD_TRY(read_ids(txn, &blobs, err));
    current->budget -= (int64_t)blobs.count * ROW_COST;
    for (size_t i = 0; i < blobs.count; i++)
        QD_TRY(qd_detach_blob(txn, blobs.ids[i], err));
    return QD_OK;
}

static qd_status remove_deleted_session(qd_txn *txn, sweep *current, int64_t session, qd_error *err)
{
    QD_TRY(remove_records(txn, current, session, err));
    if (current->budget < ROW_COST)
        return QD_OK;
    QD_TRY(QD_SQL(txn, err,
                  "DELETE FROM receipts WHERE id IN (SELECT id FROM receipts WHERE session = $1 ORDER BY key LIMIT $2)",
                  qd_sql_int(session), rows_left(current)));
    current->budget -= txn->connection->changed_rows * ROW_COST;
    /* If either DELETE stopped at its LIMIT, the budget is spent. Any budget left proves that the session is empty. */
    if (current->budget < ROW_COST)
        return QD_OK;
    current->budget -= ROW_COST;
    return QD_SQL(txn, err, "DELETE FROM sessions WHERE id = $1", qd_sql_int(session));
}

static qd_status remove_receipt(qd_txn *txn, sweep *current, int64_t receipt, qd_error *err)
{
    current->budget -= ROW_COST;
    QD_TRY(QD_SQL(txn, err, "SELECT session, size FROM receipts WHERE id = $1", qd_sql_int(receipt)));
    if (!qd_sql_has_row(txn))
        return QD_OK;
    const int64_t size = qd_column_int(txn, 1);
    QD_TRY(qd_enter_session_by_id(txn, qd_column_int(txn, 0), err));
    QD_TRY(QD_SQL(txn, err, "DELETE FROM receipts WHERE id = $1", qd_sql_int(receipt)));
    if (txn->connection->changed_rows > 0 && txn->session.id != 0)
        qd_resize_receipts(txn, -size);
    return QD_OK;
}

/* Deletes the first chunks of a blob, as many as the budget allows. */
static qd_status remove_chunks(qd_txn *txn, sweep *current, int64_t blob, bool *has_more, qd_error *err)
{
    const int64_t limit = current->budget / CHUNK_COST_OVERHEAD + 2;
    QD_TRY(QD_SQL(txn, err, "SELECT number, length(bytes) FROM chunks WHERE blob = $1 ORDER BY number LIMIT $2",
                  qd_sql_int(blob), qd_sql_int(limit)));
    int64_t last = INT64_MIN;
    while (qd_sql_has_row(txn) && current->budget > 0) {
        last = qd_column_int(txn, 0);
        const size_t size = (size_t)qd_column_int(txn, 1);
        current->budget -= (int64_t)qd_min_size(size, CHUNK_COST_LIMIT) + CHUNK_COST_OVERHEAD;
        current->swept_bytes += size;
        QD_TRY(qd_sql_next_row(txn, err));
    }
    *has_more = qd_sql_has_row(txn);
    QD_TRY(QD_SQL(txn, err, "DELETE FROM migrated_checksums WHERE blob = $1 AND number <= $2", qd_sql_int(blob),
                  qd_sql_int(last)));
    return QD_SQL(txn, err, "DELETE FROM chunks WHERE blob = $1 AND number <= $2", qd_sql_int(blob), qd_sql_int(last));
}

static qd_status remove_blob(qd_txn *txn, sweep *current, int64_t blob, qd_error *err)
{
    /* A replica whose lease has expired may be attaching this blob to a record right now. The row's lock lets only one
     * side win: either the blob is attached and stays, or it is deleted and the upload fails. */
    QD_TRY(
        QD_SQL(txn, err, "SELECT stage, size FROM blobs WHERE id = $1 AND records = 0 FOR UPDATE", qd_sql_int(blob)));
    if (!qd_sql_has_row(txn))
        return QD_OK;
    if (qd_column_int(txn, 0) == QD_BLOB_STAGED)
        txn->added.bytes -= qd_column_int(txn, 1);
    bool has_more = false;
    QD_TRY(remove_chunks(txn, current, blob, &has_more, err));
    current->budget -= ROW_COST;
    if (has_more)
        return QD_SQL(txn, err, "UPDATE blobs SET stage = $2 WHERE id = $1", qd_sql_int(blob),
                      qd_sql_int(QD_BLOB_DELETING));
    return QD_SQL(txn, err, "DELETE FROM blobs WHERE id = $1", qd_sql_int(blob));
}

typedef qd_status (*remover)(qd_txn *txn, sweep *current, int64_t id, qd_error *err);

/* Calls `remove` for each id that the last statement gives, while the budget lasts. */
static qd_status remove_each(qd_txn *txn, sweep *current, remover remove, qd_error *err)
{
    id_list found;
    QD_TRY(read_ids(txn, &found, err));
    current->has_more |= found.count > 0;
    for (size_t i = 0; i < found.count && current->budget >= ROW_COST; i++)
        QD_TRY(remove(txn, current, found.ids[i], err));
    return QD_OK;
}

/* Sessions are locked before blobs here, as in every write, so that the sweeper and a writer cannot deadlock. */
static qd_status sweep_some(qd_txn *txn, void *state, qd_error *err)
{
    sweep *current = state;
    const qd_sql_argument now = qd_sql_int(txn->now_ms);
    QD_TRY(exclude_other_sweepers(txn, err));
    QD_TRY(qd_measure_totals(txn, NULL, err));

    QD_TRY(QD_SQL(txn, err,
                  "SELECT id FROM sessions WHERE expires_ms > 0 AND expires_ms <= $1 ORDER BY expires_ms LIMIT $2", now,
                  rows_left(current)));
    QD_TRY(remove_each(txn, current, delete_if_expired, err));
    QD_TRY(QD_SQL(txn, err, "SELECT id FROM receipts WHERE expires_ms <= $1 ORDER BY expires_ms LIMIT $2", now,
                  rows_left(current)));
    QD_TRY(remove_each(txn, current, remove_receipt, err));
    QD_TRY(QD_SQL(txn, err, "SELECT id FROM sessions WHERE name IS NULL LIMIT $1", rows_left(current)));
    QD_TRY(remove_each(txn, current, remove_deleted_session, err));

    if (txn->context->database->is_shared)
        QD_TRY(QD_SQL(txn, err, "DELETE FROM holds WHERE expires_ms <= $1", now));
    QD_TRY(QD_SQL(txn, err,
                  "SELECT id FROM blobs WHERE records = 0 AND NOT EXISTS (SELECT 1 FROM holds WHERE blob = blobs.id) "
                  "ORDER BY id LIMIT $1",
                  rows_left(current)));
    return remove_each(txn, current, remove_blob, err);
}

static qd_status reclaim(qd_txn *txn, void *state, qd_error *err)
{
    sweep *current = state;
    qd_sql_connection *connection = txn->connection;
    uint64_t disk_bytes = 0;
    QD_TRY(connection->driver->reclaim(connection, current->swept_bytes, &current->has_more, err));
    QD_TRY(connection->driver->measure(connection, &disk_bytes, err));
    txn->context->stats.disk_bytes = disk_bytes;
    return QD_OK;
}

static qd_status take_step(qd_store *store, sweep *current, qd_error *err)
{
    current->budget = current->step_rows * ROW_COST;
    current->has_more = false;
    const uint64_t swept_before = current->swept_bytes;
    qd_status status = qd_run_in_background(store, QD_ACCESS_REMOVE, sweep_some, current, err);
    if (status == QD_FULL && current->step_rows > 1) {
        current->step_rows /= 2;
        current->has_more = true;
        return QD_OK;
    }
    /* SQLite can use the space of deleted rows at once, and PostgreSQL only after a vacuum. */
    const bool needs_vacuum = store->context.database->is_shared;
    if (status == QD_OK && !needs_vacuum)
        store->context.shortage.disk_room += (int64_t)(current->swept_bytes - swept_before);
    if (status == QD_OK && !current->has_more) {
        status = qd_run_in_background(store, QD_ACCESS_DIRECT, reclaim, current, err);
        if (status == QD_OK && needs_vacuum)
            store->context.shortage.disk_room += (int64_t)current->swept_bytes;
        current->swept_bytes = 0;
    }
    return status;
}

typedef struct use_batch {
    qd_use items[STEP_ROWS];
    size_t count;
} use_batch;

static qd_status save_batch(qd_txn *txn, void *state, qd_error *err)
{
    const use_batch *batch = state;
    QD_TRY(exclude_other_sweepers(txn, err));
    /* Entering a session by its id postpones its expiry by the noted read. The row is saved when the next session is
     * entered, or when the job ends. */
    for (size_t i = 0; i < batch->count; i++)
        QD_TRY(qd_enter_session_by_id(txn, batch->items[i].session, err));
    return QD_OK;
}

/* Postpones, in the database, the expiry of the sessions whose reads are noted in qd_uses. */
static qd_status save_uses(qd_store *store, qd_error *err)
{
    use_batch batch;
    for (int64_t after = 0;; after = batch.items[batch.count - 1].session) {
        batch.count = qd_copy_uses(&store->context.uses, after, batch.items, QD_COUNT(batch.items));
        if (batch.count == 0)
            return QD_OK;
        QD_TRY(qd_run_in_background(store, QD_ACCESS_REMOVE, save_batch, &batch, err));
        qd_forget_uses(&store->context.uses, batch.items, batch.count);
    }
}

static qd_status renew_leases_and_sessions(qd_store *store, qd_error *err)
{
    QD_TRY(qd_update_leases(store, err));
    QD_TRY(qd_use_visited_sessions(store, err));
    const qd_status status = save_uses(store, err);
    return status == QD_FULL ? QD_OK : status;
}

static qd_status run_sweep(qd_store *store, qd_error *err)
{
    sweep current = {.step_rows = STEP_ROWS, .has_more = true};
    for (int64_t renew_at_ms = 0; current.has_more && !store->context.sweeps.is_stopping;) {
        if (qd_steady_ms() >= renew_at_ms) {
            QD_TRY(renew_leases_and_sessions(store, err));
            renew_at_ms = qd_steady_ms() + RENEW_EVERY_MS;
        }
        QD_TRY(take_step(store, &current, err));
        qd_announce_step(&store->context.sweeps);
    }
    return QD_OK;
}

static void *run(void *state)
{
    qd_store *store = state;
    const qd_store_options *options = &store->context.options;
    qd_error err;
    bool was_failing = false;
    uint64_t served = 0;
    do {
        const bool is_failing = run_sweep(store, &err) != QD_OK;
        if (is_failing && !was_failing && options->warn) {
            qd_prefix_error(&err, "the sweep failed, and is tried again every second");
            options->warn(options->warn_state, err.detail);
        }
        was_failing = is_failing;
    } while (qd_await_next_sweep(&store->context.sweeps, qd_has_urgent_visit(&store->context.visits), &served));
    if (!was_failing)
        renew_leases_and_sessions(store, &err);
    return NULL;
}

qd_status qd_sweeper_start(qd_store *store, qd_error *err)
{
    const int failure = pthread_create(&store->sweeper, NULL, run, store);
    if (failure != 0)
        return qd_fail(err, QD_NO_MEMORY, NULL, "the store cannot start a thread: %s", strerror(failure));
    store->has_sweeper = true;
    return QD_OK;
}

void qd_sweeper_stop(qd_store *store)
{
    qd_stop_sweeps(&store->context.sweeps);
    if (store->has_sweeper)
        pthread_join(store->sweeper, NULL);
}
