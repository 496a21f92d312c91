/* The table `records`: implements the record and history functions of api/store.h. A history is a record whose blob
 * gains a chunk at each append, so the sweeper deletes a long history in small steps, as it does any blob. */
#include <assert.h>
#include <inttypes.h>
#include <stdio.h>

#include "server/store/drivers/checksums.h"
#include "server/store/tables/blobs.h"
#include "server/store/tables/sessions.h"

typedef struct record_kind {
    qd_session_count count; /* The count, in the session's row, that includes records of this kind. */
    bool has_history;       /* Deleting such a record also deletes the history of the same name. */
    /* For the error about a missing record: what to call it, the route that lists the others, and any more advice. */
    const char *noun, *list_route, *advice;
} record_kind;

static const record_kind kinds[] = {
    [QD_RECORD_CALIBRATOR] = {QD_CALIBRATOR_COUNT, true, "calibrator", "calibrators",
                              ", and POST /calibrate makes one"},
    [QD_RECORD_WEIGHT] = {QD_WEIGHT_COUNT, false, "weights", "weights", ""},
    [QD_RECORD_HISTORY] = {QD_NOT_COUNTED, false, "history", "calibrators", ""},
};
static_assert(QD_COUNT(kinds) == QD_RECORD_KINDS, "every kind of record needs a row");

#define ONE_RECORD " WHERE session = $1 AND kind = $2 AND name = $3"
#define RECORD_KEY(txn, kind, name) qd_sql_int((txn)->session.id), qd_sql_int(kind), qd_sql_text(name)

/* The blob and the stored bytes of an existing record, which a write must release when it replaces the record. */
typedef struct footprint {
    bool exists;
    int64_t blob;
    int64_t size;
} footprint;

static qd_status not_found(qd_record_kind kind, const char *session, const char *name, qd_error *err)
{
    return qd_fail(err, QD_NOT_FOUND, NULL,
                   "session '%s' has no %s named '%s'; GET /sessions/%s/%s lists those that it has%s", session,
                   kinds[kind].noun, name, session, kinds[kind].list_route, kinds[kind].advice);
}

static qd_status damaged(const qd_txn *txn, qd_record_kind kind, const char *name, qd_error *err)
{
    char what[256];
    snprintf(what, sizeof what, "%s '%.100s' of session '%.100s'", kind == QD_RECORD_WEIGHT ? "weight" : "calibrator",
             name, txn->session.name);
    return qd_found_damage(txn, what, err);
}

static qd_record_identity identify(const qd_txn *txn, qd_record_kind kind, const qd_record *record)
{
    return (qd_record_identity){txn->session.id, kind, qd_sql_text(record->name).bytes, record->blob};
}

static qd_status read_record(qd_txn *txn, qd_arena *arena, qd_record_kind kind, bool with_state, qd_record *out,
                             qd_error *err)
{
    *out = (qd_record){.version = qd_column_int(txn, 1), .blob = qd_column_int(txn, 2)};
    QD_TRY(qd_column_text(txn, 0, arena, &out->name, err));
    QD_TRY(qd_column_bytes(txn, 3, arena, &out->header, err));
    if (with_state)
        QD_TRY(qd_column_bytes(txn, 4, arena, &out->state, err));
    const qd_record_identity identity = identify(txn, kind, out);
    if (qd_record_checksum(identity, out->header) != qd_column_int(txn, 5) ||
        (with_state && qd_record_checksum(identity, out->state) != qd_column_int(txn, 6)))
        return damaged(txn, kind, out->name, err);
    return QD_OK;
}

qd_status qd_store_get_record(qd_txn *txn, qd_arena *arena, qd_record_kind kind, const char *session, const char *name,
                              bool with_state, qd_record *out, qd_error *err)
{
    QD_TRY(qd_enter_session(txn, session, false, err));
    QD_TRY(
        QD_SQL(txn, err,
               "SELECT name, version, blob, header, CASE WHEN $4 = 1 THEN state END, header_checksum, state_checksum "
               "FROM records" ONE_RECORD,
               RECORD_KEY(txn, kind, name), qd_sql_int(with_state)));
    if (!qd_sql_has_row(txn))
        return not_found(kind, session, name, err);
    return read_record(txn, arena, kind, with_state, out, err);
}

qd_status qd_store_list_records(qd_txn *txn, qd_arena *arena, qd_record_kind kind, const char *session, bool with_state,
                                qd_record **out, size_t *count, qd_error *err)
{
    QD_TRY(qd_enter_session(txn, session, false, err));
    const int64_t expected = kinds[kind].count == QD_NOT_COUNTED ? 0 : txn->session.counts[kinds[kind].count];
    qd_buffer list = {.arena = arena};
    QD_TRY(qd_buffer_reserve(&list, (size_t)expected * sizeof **out, err));
    QD_TRY(
        QD_SQL(txn, err,
               "SELECT name, version, blob, header, CASE WHEN $3 = 1 THEN state END, header_checksum, state_checksum "
               "FROM records WHERE session = $1 AND kind = $2 ORDER BY name",
               qd_sql_int(txn->session.id), qd_sql_int(kind), qd_sql_int(with_state)));
    while (qd_sql_has_row(txn)) {
        qd_record record;
        QD_TRY(read_record(txn, arena, kind, with_state, &record, err));
        QD_TRY(qd_buffer_append(&list, &record, sizeof record, err));
        QD_TRY(qd_sql_next_row(txn, err));
    }
    *out = (qd_record *)(void *)list.data;
    *count = list.size / sizeof **out;
    return QD_OK;
}

static qd_status find_footprint(qd_txn *txn, qd_record_kind kind, const char *session, const char *name, bool lock,
                                footprint *out, qd_error *err)
{
    QD_TRY(qd_enter_session(txn, session, lock, err));
    QD_TRY(QD_SQL(txn, err, "SELECT blob, size FROM records" ONE_RECORD, RECORD_KEY(txn, kind, name)));
    *out = qd_sql_has_row(txn) ? (footprint){true, qd_column_int(txn, 0), qd_column_int(txn, 1)} : (footprint){0};
    return QD_OK;
}

static void count_records(qd_txn *txn, qd_record_kind kind, int64_t added)
{
    if (kinds[kind].count == QD_NOT_COUNTED)
        return;
    txn->session.counts[kinds[kind].count] += added;
    txn->session.is_changed = true;
}

static qd_status write_record(qd_txn *txn, qd_record_kind kind, qd_record *record, const footprint *old, qd_error *err)
{
    int64_t size = 0;
    if (record->blob != 0)
        QD_TRY(qd_attach_blob(txn, record->blob, &size, err));
    QD_TRY(qd_detach_blob(txn, old->blob, err));
    size += (int64_t)(strlen(record->name) + record->header.size + record->state.size);
    qd_resize_session(txn, size - old->size);
    if (!old->exists)
        count_records(txn, kind, 1);
    QD_TRY(qd_sql_new_id(txn, &record->version, err));
    const qd_record_identity identity = identify(txn, kind, record);
    return QD_SQL(txn, err,
                  "INSERT INTO records (session, kind, name, version, blob, size, header, state, header_checksum, "
                  "state_checksum) "
                  "VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10) ON CONFLICT (session, kind, name) "
                  "DO UPDATE SET version = $4, blob = $5, size = $6, header = $7, state = $8, header_checksum = $9, "
                  "state_checksum = $10",
                  RECORD_KEY(txn, kind, record->name), qd_sql_int(record->version), qd_sql_int(record->blob),
                  qd_sql_int(size), qd_sql_bytes(record->header), qd_sql_bytes(record->state),
                  qd_sql_int(qd_record_checksum(identity, record->header)),
                  qd_sql_int(qd_record_checksum(identity, record->state)));
}

qd_status qd_store_put_record(qd_txn *txn, qd_record_kind kind, const char *session, qd_record *record, qd_error *err)
{
    footprint old;
    QD_TRY(find_footprint(txn, kind, session, record->name, true, &old, err));
    const uint64_t quota = txn->context->options.max_calibrators;
    if (!old.exists && kinds[kind].count == QD_CALIBRATOR_COUNT && quota > 0 &&
        (uint64_t)txn->session.counts[QD_CALIBRATOR_COUNT] >= quota) {
        txn->limit = QD_LIMIT_COUNT;
        return qd_fail(err, QD_FULL, NULL,
                       "the quota of %" PRIu64 " calibrators in session '%s' is full; delete some, use another "
                       "session, or raise --max-calibrators",
                       quota, session);
    }
    return write_record(txn, kind, record, &old, err);
}

/* `*old` gets what the record had, or shows that it did not exist. */
static qd_status remove_record(qd_txn *txn, qd_record_kind kind, const char *session, const char *name, footprint *old,
                               qd_error *err)
{
    QD_TRY(find_footprint(txn, kind, session, name, true, old, err));
    if (!old->exists)
        return QD_OK;
    qd_resize_session(txn, -old->size);
    count_records(txn, kind, -1);
    txn->needs_sweep = true;
    QD_TRY(qd_detach_blob(txn, old->blob, err));
    return QD_SQL(txn, err, "DELETE FROM records" ONE_RECORD, RECORD_KEY(txn, kind, name));
}

qd_status qd_store_delete_record(qd_txn *txn, qd_record_kind kind, const char *session, const char *name, qd_error *err)
{
    footprint old;
    QD_TRY(remove_record(txn, kind, session, name, &old, err));
    if (!old.exists)
        return not_found(kind, session, name, err);
    return kinds[kind].has_history ? qd_store_clear_history(txn, session, name, err) : QD_OK;
}

qd_status qd_store_append_history(qd_txn *txn, const char *session, const char *name, qd_bytes bytes, qd_error *err)
{
    footprint old;
    QD_TRY(find_footprint(txn, QD_RECORD_HISTORY, session, name, true, &old, err));
    qd_record history = {.name = name, .blob = old.blob};
    if (!old.exists) {
        QD_TRY(qd_insert_blob(txn, &history.blob, err));
        QD_TRY(write_record(txn, QD_RECORD_HISTORY, &history, &old, err));
    }
    /* The record's version serves as the number of the new chunk. A new id would not do, because PostgreSQL's
     * connections take ids in blocks, so a later append could get a smaller id. */
    QD_TRY(QD_SQL(txn, err,
                  "UPDATE records SET version = version + 1, size = size + $4" ONE_RECORD " RETURNING version",
                  RECORD_KEY(txn, QD_RECORD_HISTORY, name), qd_sql_int((int64_t)bytes.size)));
    qd_resize_session(txn, (int64_t)bytes.size);
    return qd_insert_chunk(txn, history.blob, qd_column_int(txn, 0), bytes, err);
}

qd_status qd_store_read_history(qd_txn *txn, qd_arena *arena, const char *session, const char *name, qd_bytes *out,
                                qd_error *err)
{
    footprint history;
    QD_TRY(find_footprint(txn, QD_RECORD_HISTORY, session, name, false, &history, err));
    qd_buffer joined = {.arena = arena};
    QD_TRY(qd_buffer_reserve(&joined, (size_t)history.size, err));
    if (history.exists)
        QD_TRY(qd_join_chunks(txn, history.blob, &joined, err));
    /* A chunk that is lost altogether shows only in the size. */
    if (history.exists && (int64_t)(strlen(name) + joined.size) != history.size)
        return damaged(txn, QD_RECORD_HISTORY, name, err);
    *out = qd_buffer_bytes(&joined);
    return QD_OK;
}

qd_status qd_store_clear_history(qd_txn *txn, const char *session, const char *name, qd_error *err)
{
    footprint old;
    return remove_record(txn, QD_RECORD_HISTORY, session, name, &old, err);
}
