#include "server/store/tables/sessions.h"

#include "server/store/transactions/transaction.h"

#define SESSION_COLUMNS "id, name, created_ms, ttl_seconds, expires_ms, calibrators, weights, size, receipt_size"

/* A read postpones a session's expiry only in this process's memory, until the sweeper saves it. If the session would
 * expire this soon, the sweeper is woken at once, or another replica might find the session expired. */
enum { EXPIRING_SOON_MS = 5000 };

static int64_t expiry_after(int64_t used_ms, int64_t ttl_seconds)
{
    if (ttl_seconds <= 0)
        return 0;
    return ttl_seconds < (INT64_MAX - used_ms) / 1000 ? used_ms + ttl_seconds * 1000 : INT64_MAX;
}

/* Reads the current row of a statement that selects SESSION_COLUMNS. `out->id` is 0 if there is no row. */
static qd_status read_row(qd_txn *txn, bool is_locked, qd_session_row *out, qd_error *err)
{
    *out = (qd_session_row){0};
    if (!qd_sql_has_row(txn))
        return QD_OK;
    qd_bytes name;
    QD_TRY(qd_column_view(txn, 1, &name, err));
    memcpy(out->name, name.data, qd_min_size(name.size, QD_MAX_SESSION_BYTES));
    out->id = qd_column_int(txn, 0);
    out->created_ms = qd_column_int(txn, 2);
    out->ttl_seconds = qd_column_int(txn, 3);
    out->expires_ms = qd_column_int(txn, 4);
    out->counts[QD_CALIBRATOR_COUNT] = qd_column_int(txn, 5);
    out->counts[QD_WEIGHT_COUNT] = qd_column_int(txn, 6);
    out->size = qd_column_int(txn, 7);
    out->receipt_size = qd_column_int(txn, 8);
    out->is_locked = is_locked;
    return QD_OK;
}

static qd_session describe(const qd_session_row *row, const char *name)
{
    return (qd_session){.id = name,
                        .created_ms = row->created_ms,
                        .ttl_seconds = row->ttl_seconds,
                        .expires_ms = row->expires_ms,
                        .calibrator_count = row->counts[QD_CALIBRATOR_COUNT],
                        .weight_count = row->counts[QD_WEIGHT_COUNT],
                        .stored_bytes = row->size,
                        .receipt_bytes = row->receipt_size};
}

void qd_resize_session(qd_txn *txn, int64_t added_bytes)
{
    txn->session.size += added_bytes;
    txn->session.is_changed |= added_bytes != 0;
    txn->added.bytes += added_bytes;
}

void qd_resize_receipts(qd_txn *txn, int64_t added_bytes)
{
    qd_resize_session(txn, added_bytes);
    txn->session.receipt_size += added_bytes;
    txn->added.receipt_bytes += added_bytes;
}

qd_status qd_mark_session_deleted(qd_txn *txn, qd_error *err)
{
    const int64_t id = txn->session.id;
    txn->added.sessions--;
    txn->added.bytes -= txn->session.size;
    txn->added.receipt_bytes -= txn->session.receipt_size;
    txn->session = (qd_session_row){0};
    txn->needs_sweep = true;
    return QD_SQL(txn, err, "UPDATE sessions SET name = NULL, expires_ms = 0 WHERE id = $1", qd_sql_int(id));
}

static void postpone_expiry(qd_session_row *row, int64_t used_ms)
{
    const int64_t expires_ms = expiry_after(used_ms, row->ttl_seconds);
    if (expires_ms > row->expires_ms) {
        row->expires_ms = expires_ms;
        row->is_changed |= row->is_locked;
    }
}

bool qd_is_session_visited(qd_txn *txn)
{
    const qd_session_row *row = &txn->session;
    return row->id != 0 &&
           qd_match_visits(&txn->context->visits, (qd_sighting){row->name, row->id, row->ttl_seconds, row->expires_ms});
}

/* Postpones the entered session's expiry by the uses that only this process knows of. */
static void apply_unsaved_uses(qd_txn *txn)
{
    const int64_t used_ms =
        qd_is_session_visited(txn) ? txn->now_ms : qd_noted_use(&txn->context->uses, txn->session.id);
    postpone_expiry(&txn->session, used_ms);
}

static bool has_expired(qd_txn *txn)
{
    qd_session_row *row = &txn->session;
    if (row->expires_ms == 0 || row->expires_ms > txn->now_ms)
        return false;
    apply_unsaved_uses(txn);
    return row->expires_ms <= txn->now_ms;
}

/* Like qd_enter_session, but a missing session is no error: it leaves `txn->session.id` at 0. */
static qd_status find_session(qd_txn *txn, const char *name, bool lock, qd_error *err)
{
    if (lock && txn->connection->access == QD_ACCESS_READ)
        return qd_fail(err, QD_INTERNAL, NULL, "a write was tried in a transaction for reading");
    qd_session_row *row = &txn->session;
    if (row->id != 0 && (row->is_locked || !lock) && strcmp(row->name, name) == 0)
        return QD_OK;

    QD_TRY(qd_txn_leave_session(txn, err));
    if (lock)
        QD_TRY(
            QD_SQL(txn, err, "SELECT " SESSION_COLUMNS " FROM sessions WHERE name = $1 FOR UPDATE", qd_sql_text(name)));
    else
        QD_TRY(QD_SQL(txn, err, "SELECT " SESSION_COLUMNS " FROM sessions WHERE name = $1", qd_sql_text(name)));
    QD_TRY(read_row(txn, lock, row, err));
    if (!has_expired(txn))
        return QD_OK;
    if (lock)
        return qd_mark_session_deleted(txn, err);
    *row = (qd_session_row){0};
    return QD_OK;
}

qd_status qd_enter_session(qd_txn *txn, const char *name, bool lock, qd_error *err)
{
    QD_TRY(find_session(txn, name, lock, err));
    if (txn->session.id == 0)
        return qd_fail(err, QD_NOT_FOUND, "session",
                       "'%s' does not exist, or has expired; GET /sessions lists those that do, and POST /calibrate "
                       "makes one",
                       name);
    return QD_OK;
}

qd_status qd_enter_session_by_id(qd_txn *txn, int64_t id, qd_error *err)
{
    if (txn->session.id == id && txn->session.is_locked)
        return QD_OK;
    QD_TRY(qd_txn_leave_session(txn, err));
    QD_TRY(QD_SQL(txn, err, "SELECT " SESSION_COLUMNS " FROM sessions WHERE id = $1 AND name IS NOT NULL FOR UPDATE",
                  qd_sql_int(id)));
    QD_TRY(read_row(txn, true, &txn->session, err));
    apply_unsaved_uses(txn);
    return QD_OK;
}

/* Inserts nothing, and sets `*is_new` to false, if another transaction has just created a session of that name. */
static qd_status insert_session(qd_txn *txn, const char *name, int64_t ttl_seconds, bool *is_new, qd_error *err)
{
    const size_t length = strlen(name);
    if (length > QD_MAX_SESSION_BYTES)
        return qd_fail(err, QD_INVALID, "session", "has %zu bytes; use at most %d", length, QD_MAX_SESSION_BYTES);
    int64_t id = 0;
    QD_TRY(qd_sql_new_ids(txn, &id, 1, err));
    QD_TRY(QD_SQL(txn, err,
                  "INSERT INTO sessions (" SESSION_COLUMNS ") VALUES ($1, $2, $3, $4, $5, 0, 0, $6, 0) "
                  "ON CONFLICT (name) DO NOTHING",
                  qd_sql_int(id), qd_sql_text(name), qd_sql_int(txn->now_ms), qd_sql_int(ttl_seconds),
                  qd_sql_int(expiry_after(txn->now_ms, ttl_seconds)), qd_sql_int((int64_t)length)));
    *is_new = txn->connection->changed_rows > 0;
    if (*is_new) {
        txn->added.sessions++;
        txn->added.bytes += (int64_t)length;
    }
    return QD_OK;
}

qd_status qd_store_lock_session(qd_txn *txn, const char *id, bool create, int64_t ttl_seconds, qd_session *out,
                                qd_error *err)
{
    bool is_new = false;
    QD_TRY(create ? find_session(txn, id, true, err) : qd_enter_session(txn, id, true, err));
    /* This loops because another transaction may create the session first, and a third may delete it again before this
     * one gets its lock. */
    while (txn->session.id == 0) {
        QD_TRY(insert_session(txn, id, ttl_seconds, &is_new, err));
        QD_TRY(find_session(txn, id, true, err));
    }
    postpone_expiry(&txn->session, txn->now_ms);
    *out = describe(&txn->session, id);
    out->is_new = is_new;
    return QD_OK;
}

qd_status qd_store_use_session(qd_txn *txn, const char *id, qd_error *err)
{
    QD_TRY(qd_enter_session(txn, id, false, err));
    if (txn->session.ttl_seconds > 0) {
        qd_note_use(&txn->context->uses, (qd_use){txn->session.id, txn->now_ms});
        if (txn->session.expires_ms - txn->now_ms < EXPIRING_SOON_MS)
            qd_request_sweep(&txn->context->sweeps);
        postpone_expiry(&txn->session, txn->now_ms);
    }
    return QD_OK;
}

qd_status qd_store_get_session(qd_txn *txn, const char *id, qd_session *out, qd_error *err)
{
    QD_TRY(qd_enter_session(txn, id, false, err));
    *out = describe(&txn->session, id);
    return QD_OK;
}

qd_status qd_store_list_sessions(qd_txn *txn, qd_arena *arena, const char *after, size_t limit, qd_session **out,
                                 size_t *count, qd_error *err)
{
    qd_buffer list = {.arena = arena};
    QD_TRY(qd_buffer_reserve(&list, 0, err));
    QD_TRY(qd_txn_leave_session(txn, err));
    QD_TRY(QD_SQL(txn, err,
                  "SELECT " SESSION_COLUMNS " FROM sessions WHERE name > $1 AND (expires_ms = 0 OR expires_ms > $2) "
                  "ORDER BY name LIMIT $3",
                  qd_sql_text(after ? after : ""), qd_sql_int(txn->now_ms),
                  qd_sql_int((int64_t)qd_min_size(limit, INT32_MAX))));
    while (qd_sql_has_row(txn)) {
        qd_session_row row;
        QD_TRY(read_row(txn, false, &row, err));
        qd_session session = describe(&row, NULL);
        QD_TRY(qd_column_text(txn, 1, arena, &session.id, err));
        QD_TRY(qd_buffer_append(&list, &session, sizeof session, err));
        QD_TRY(qd_sql_next_row(txn, err));
    }
    *out = (qd_session *)(void *)list.data;
    *count = list.size / sizeof **out;
    return QD_OK;
}

qd_status qd_store_set_session_ttl(qd_txn *txn, const char *id, int64_t ttl_seconds, qd_error *err)
{
    QD_TRY(qd_enter_session(txn, id, true, err));
    txn->session.ttl_seconds = ttl_seconds;
    txn->session.expires_ms = expiry_after(txn->now_ms, ttl_seconds);
    txn->session.is_changed = true;
    return QD_OK;
}

qd_status qd_store_delete_session(qd_txn *txn, const char *id, qd_error *err)
{
    QD_TRY(qd_enter_session(txn, id, true, err));
    /* This makes a visit that began before the session was made notice the deletion too. */
    (void)qd_is_session_visited(txn);
    return qd_mark_session_deleted(txn, err);
}
