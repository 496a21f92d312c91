#include "server/store/tables/records.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>

#include "server/store/drivers/checksums.h"
#include "server/store/tables/blobs.h"
#include "server/store/tables/sessions.h"
#include "server/store/transactions/pending_records.h"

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

#define KIND_IN_SESSION " FROM records WHERE session = $1 AND kind = $2"
#define KIND_ARGUMENTS(txn, kind) qd_sql_int((txn)->session.id), qd_sql_int(kind)
#define SELECT_RECORDS                                                                                                 \
    "SELECT version, name, blob, header, CASE WHEN $3 = 1 THEN state END, header_checksum, "                           \
    "state_checksum" KIND_IN_SESSION

static qd_status not_found(qd_record_kind kind, const char *session, const char *name, qd_error *err)
{
    return qd_fail(err, QD_NOT_FOUND, NULL,
                   "session '%s' has no %s named '%s'; GET /sessions/%s/%s lists those that it has%s", session,
                   kinds[kind].noun, name, session, kinds[kind].list_route, kinds[kind].advice);
}

qd_status qd_record_is_damaged(const qd_txn *txn, qd_record_kind kind, const char *name, qd_error *err)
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
    *out = (qd_record){.version = qd_column_int(txn, 0), .blob = qd_column_int(txn, 2)};
    QD_TRY(qd_column_text(txn, 1, arena, &out->name, err));
    QD_TRY(qd_column_bytes(txn, 3, arena, &out->header, err));
    if (with_state)
        QD_TRY(qd_column_bytes(txn, 4, arena, &out->state, err));
    const qd_record_identity identity = identify(txn, kind, out);
    if (qd_record_checksum(identity, out->header) != qd_column_int(txn, 5) ||
        (with_state && qd_record_checksum(identity, out->state) != qd_column_int(txn, 6)))
        return qd_record_is_damaged(txn, kind, out->name, err);
    return QD_OK;
}

/* A search for records by name. Those that are not pending are looked up in the database. */
typedef struct record_search {
    qd_arena *arena;
    qd_record_kind kind;
    bool with_state;
    void *results;          /* An array of records or of footprints. */
    qd_sql_argument *names; /* The names to look up, */
    size_t *places;         /* and the place of each in `results`. */
    size_t count;
} record_search;

typedef qd_status (*pending_taker)(const record_search *search, size_t place, const qd_record_row *row, qd_error *err);

/* Hands the pending ones of `records` to `take`, and lists the others in `search`. */
static qd_status search_pending(const qd_txn *txn, record_search *search, const qd_record *records, size_t count,
                                pending_taker take, qd_error *err)
{
    search->names = QD_TRY_NEW(qd_arena_alloc(search->arena, count, sizeof *search->names, err));
    search->places = QD_TRY_NEW(qd_arena_alloc(search->arena, count, sizeof *search->places, err));
    for (size_t i = 0; i < count; i++) {
        const qd_record_row *row = qd_find_pending_record(txn, search->kind, records[i].name);
        if (row) {
            QD_TRY(take(search, i, row, err));
        } else {
            search->names[search->count] = qd_sql_text(records[i].name);
            search->places[search->count++] = i;
        }
    }
    return QD_OK;
}

static qd_status take_pending_record(const record_search *search, size_t place, const qd_record_row *row, qd_error *err)
{
    qd_record *out = (qd_record *)search->results + place;
    *out = (qd_record){out->name, row->record.version, row->record.header, .blob = row->record.blob};
    out->header.data = QD_TRY_NEW(qd_arena_copy(search->arena, out->header.data, out->header.size, 1, err));
    if (!search->with_state)
        return QD_OK;
    out->state = row->record.state;
    out->state.data = QD_TRY_NEW(qd_arena_copy(search->arena, out->state.data, out->state.size, 1, err));
    return QD_OK;
}

static qd_status take_record(qd_txn *txn, size_t number, void *state, qd_error *err)
{
    const record_search *search = state;
    qd_record *out = (qd_record *)search->results + search->places[number];
    return read_record(txn, search->arena, search->kind, search->with_state, out, err);
}

qd_status qd_store_find_records(qd_txn *txn, qd_arena *arena, qd_record_kind kind, const char *session, bool with_state,
                                qd_record *records, size_t count, qd_error *err)
{
    for (size_t i = 0; i < count; i++)
        records[i] = (qd_record){.name = records[i].name};
    QD_TRY(qd_enter_session(txn, session, false, err));
    record_search search = {arena, kind, with_state, .results = records};
    QD_TRY(search_pending(txn, &search, records, count, take_pending_record, err));
    const qd_sql_batch batch = {SELECT_RECORDS " AND name = $4",
                                QD_SQL_FOR_EACH_KEY("$4", SELECT_RECORDS " AND name = given.key"),
                                QD_SQL_ARGUMENTS(KIND_ARGUMENTS(txn, kind), qd_sql_int(with_state)),
                                .rows = search.names,
                                search.count,
                                1,
                                take_record,
                                &search};
    return qd_sql_run_batch(txn, &batch, err);
}

qd_status qd_store_get_record(qd_txn *txn, qd_arena *arena, qd_record_kind kind, const char *session, const char *name,
                              bool with_state, qd_record *out, qd_error *err)
{
    out->name = name;
    QD_TRY(qd_store_find_records(txn, arena, kind, session, with_state, out, 1, err));
    return out->version != 0 ? QD_OK : not_found(kind, session, name, err);
}

qd_status qd_store_list_records(qd_txn *txn, qd_arena *arena, qd_record_kind kind, const char *session, bool with_state,
                                qd_record **out, size_t *count, qd_error *err)
{
    QD_TRY(qd_enter_session(txn, session, false, err));
    QD_TRY(qd_save_pending_records(txn, err));
    const int64_t expected = kinds[kind].count == QD_NOT_COUNTED ? 0 : txn->session.counts[kinds[kind].count];
    qd_buffer list = {.arena = arena};
    QD_TRY(qd_buffer_reserve(&list, (size_t)expected * sizeof **out, err));
    QD_TRY(QD_SQL(txn, err, SELECT_RECORDS " ORDER BY name", KIND_ARGUMENTS(txn, kind), qd_sql_int(with_state)));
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

static qd_status take_pending_footprint(const record_search *search, size_t place, const qd_record_row *row,
                                        qd_error *err)
{
    (void)err;
    ((qd_footprint *)search->results)[place] = (qd_footprint){row->record.version, row->record.blob, row->size};
    return QD_OK;
}

static qd_status take_footprint(qd_txn *txn, size_t number, void *state, qd_error *err)
{
    (void)err;
    const record_search *search = state;
    qd_footprint *out = (qd_footprint *)search->results + search->places[number];
    *out = (qd_footprint){qd_column_int(txn, 0), qd_column_int(txn, 1), qd_column_int(txn, 2)};
    return QD_OK;
}

qd_status qd_find_footprints(qd_txn *txn, qd_arena *arena, qd_record_kind kind, const qd_record *records, size_t count,
                             qd_footprint **out, qd_error *err)
{
    *out = QD_TRY_NEW(qd_arena_zeroed(arena, count, sizeof **out, err));
    record_search search = {arena, kind, .results = *out};
    QD_TRY(search_pending(txn, &search, records, count, take_pending_footprint, err));
    const qd_sql_batch batch = {
        "SELECT version, blob, size" KIND_IN_SESSION " AND name = $3",
        QD_SQL_FOR_EACH_KEY("$3", "SELECT version, blob, size" KIND_IN_SESSION " AND name = given.key"),
        QD_SQL_ARGUMENTS(KIND_ARGUMENTS(txn, kind)),
        .rows = search.names,
        search.count,
        1,
        take_footprint,
        &search};
    return qd_sql_run_batch(txn, &batch, err);
}

qd_status qd_store_measure_records(qd_txn *txn, qd_arena *arena, qd_record_kind kind, const char *session,
                                   const qd_record *records, size_t count, size_t *sizes, qd_error *err)
{
    qd_footprint *found = NULL;
    QD_TRY(qd_enter_session(txn, session, false, err));
    QD_TRY(qd_find_footprints(txn, arena, kind, records, count, &found, err));
    for (size_t i = 0; i < count; i++)
        sizes[i] = (size_t)found[i].size;
    return QD_OK;
}

static qd_status count_records(qd_txn *txn, qd_record_kind kind, int64_t added, qd_error *err)
{
    if (kinds[kind].count == QD_NOT_COUNTED || added == 0)
        return QD_OK;
    const int64_t count = txn->session.counts[kinds[kind].count] += added;
    txn->session.is_changed = true;
    const uint64_t quota = txn->context->options.max_calibrators;
    if (added < 0 || kinds[kind].count != QD_CALIBRATOR_COUNT || quota == 0 || (uint64_t)count <= quota)
        return QD_OK;
    txn->limit = QD_LIMIT_COUNT;
    return qd_fail(err, QD_FULL, NULL,
                   "the quota of %" PRIu64 " calibrators in session '%s' is full; delete some, use another session, "
                   "or raise --max-calibrators",
                   quota, txn->session.name);
}

/* Points the records' blobs to them, in place of the `old` ones. `sizes` gets the size of each record's blob. */
static qd_status exchange_blobs(qd_txn *txn, qd_arena *arena, const qd_record *records, const qd_footprint *old,
                                size_t count, int64_t *sizes, qd_error *err)
{
    qd_sql_argument *blobs = QD_TRY_NEW(qd_arena_alloc(arena, count, sizeof *blobs, err));
    int64_t *blob_sizes = QD_TRY_NEW(qd_arena_alloc(arena, count, sizeof *blob_sizes, err));
    size_t blob_count = 0;
    for (size_t i = 0; i < count; i++)
        if (records[i].blob != 0)
            blobs[blob_count++] = qd_sql_int(records[i].blob);
    QD_TRY(qd_attach_blobs(txn, blobs, blob_count, blob_sizes, err));
    blob_count = 0;
    for (size_t i = 0; i < count; i++) {
        sizes[i] = records[i].blob != 0 ? *blob_sizes++ : 0;
        if (old[i].blob != 0)
            blobs[blob_count++] = qd_sql_int(old[i].blob);
    }
    return qd_detach_blobs(txn, blobs, blob_count, err);
}

qd_status qd_store_put_records(qd_txn *txn, qd_arena *arena, qd_record_kind kind, const char *session,
                               qd_record *records, size_t count, qd_error *err)
{
    qd_footprint *old = NULL;
    QD_TRY(qd_enter_session(txn, session, true, err));
    QD_TRY(qd_find_footprints(txn, arena, kind, records, count, &old, err));
    int64_t new_count = 0;
    for (size_t i = 0; i < count; i++)
        new_count += old[i].version == 0;
    QD_TRY(count_records(txn, kind, new_count, err));

    int64_t *sizes = QD_TRY_NEW(qd_arena_alloc(arena, count, 2 * sizeof *sizes, err));
    int64_t *versions = sizes + count;
    QD_TRY(exchange_blobs(txn, arena, records, old, count, sizes, err));
    QD_TRY(qd_sql_new_ids(txn, versions, count, err));
    qd_record_row *rows = QD_TRY_NEW(qd_arena_alloc(arena, count, sizeof *rows, err));
    for (size_t i = 0; i < count; i++) {
        records[i].version = versions[i];
        sizes[i] += (int64_t)(strlen(records[i].name) + records[i].header.size + records[i].state.size);
        qd_resize_session(txn, sizes[i] - old[i].size);
        rows[i] = (qd_record_row){txn->session.id, kind, records[i], sizes[i]};
    }
    return qd_write_records(txn, arena, rows, count, err);
}

qd_status qd_remove_record(qd_txn *txn, qd_record_kind kind, const char *name, bool *existed, qd_error *err)
{
    QD_TRY(qd_settle_pending_record(txn, kind, name, err));
    QD_TRY(QD_SQL(txn, err, "DELETE" KIND_IN_SESSION " AND name = $3 RETURNING blob, size", KIND_ARGUMENTS(txn, kind),
                  qd_sql_text(name)));
    *existed = qd_sql_has_row(txn);
    if (!*existed)
        return QD_OK;
    const int64_t blob = qd_column_int(txn, 0);
    qd_resize_session(txn, -qd_column_int(txn, 1));
    txn->needs_sweep = true;
    QD_TRY(qd_sql_next_row(txn, err));
    QD_TRY(count_records(txn, kind, -1, err));
    return qd_detach_blob(txn, blob, err);
}

qd_status qd_store_delete_record(qd_txn *txn, qd_record_kind kind, const char *session, const char *name, qd_error *err)
{
    bool existed = false;
    QD_TRY(qd_enter_session(txn, session, true, err));
    QD_TRY(qd_remove_record(txn, kind, name, &existed, err));
    if (!existed)
        return not_found(kind, session, name, err);
    return kinds[kind].has_history ? qd_remove_record(txn, QD_RECORD_HISTORY, name, &existed, err) : QD_OK;
}
