/* Implements the history functions of api/store.h. A history is a record whose blob gains a chunk at each append, so
 * the sweeper deletes a long history in small steps, as it does any blob. */
#include "server/store/tables/blobs.h"
#include "server/store/tables/records.h"
#include "server/store/tables/sessions.h"
#include "server/store/transactions/pending_records.h"

/* Gives an empty blob to each history that does not exist yet. */
static qd_status begin_missing(qd_txn *txn, qd_arena *arena, const qd_record *additions, qd_footprint *histories,
                               size_t count, qd_error *err)
{
    size_t missing = 0;
    for (size_t i = 0; i < count; i++)
        missing += histories[i].version == 0;
    int64_t *blobs = QD_TRY_NEW(qd_arena_alloc(arena, missing, sizeof *blobs, err));
    QD_TRY(qd_insert_attached_blobs(txn, arena, blobs, missing, err));
    for (size_t i = 0; i < count; i++) {
        if (histories[i].version != 0)
            continue;
        histories[i] = (qd_footprint){.blob = *blobs++, .size = (int64_t)strlen(additions[i].name)};
        qd_resize_session(txn, histories[i].size);
    }
    return QD_OK;
}

qd_status qd_store_append_histories(qd_txn *txn, qd_arena *arena, const char *session, const qd_record *additions,
                                    size_t count, qd_error *err)
{
    qd_footprint *old = NULL;
    QD_TRY(qd_enter_session(txn, session, true, err));
    QD_TRY(qd_find_footprints(txn, arena, QD_RECORD_HISTORY, additions, count, &old, err));
    QD_TRY(begin_missing(txn, arena, additions, old, count, err));

    qd_record_row *rows = QD_TRY_NEW(qd_arena_alloc(arena, count, sizeof *rows, err));
    qd_chunk_row *chunks = QD_TRY_NEW(qd_arena_alloc(arena, count, sizeof *chunks, err));
    for (size_t i = 0; i < count; i++) {
        /* The record's version serves as the number of the new chunk. A new id would not do, because PostgreSQL's
         * connections take ids in blocks, so a later append could get a smaller id. */
        const qd_record history = {additions[i].name, old[i].version + 1, .blob = old[i].blob};
        const int64_t added = (int64_t)additions[i].state.size;
        rows[i] = (qd_record_row){txn->session.id, QD_RECORD_HISTORY, history, old[i].size + added};
        chunks[i] = qd_chunk_row_of(history.blob, history.version, additions[i].state);
        qd_resize_session(txn, added);
    }
    QD_TRY(qd_write_records(txn, arena, rows, count, err));
    return qd_insert_chunks(txn, chunks, count, err);
}

qd_status qd_store_read_history(qd_txn *txn, qd_arena *arena, const char *session, const char *name, qd_bytes *out,
                                qd_error *err)
{
    qd_footprint *history = NULL;
    QD_TRY(qd_enter_session(txn, session, false, err));
    QD_TRY(qd_find_footprints(txn, arena, QD_RECORD_HISTORY, &(qd_record){.name = name}, 1, &history, err));
    qd_buffer joined = {.arena = arena};
    QD_TRY(qd_buffer_reserve(&joined, (size_t)history->size, err));
    if (history->version != 0)
        QD_TRY(qd_join_chunks(txn, history->blob, &joined, err));
    /* A chunk that is lost altogether shows only in the size. */
    if (history->version != 0 && (int64_t)(strlen(name) + joined.size) != history->size)
        return qd_record_is_damaged(txn, QD_RECORD_HISTORY, name, err);
    *out = qd_buffer_bytes(&joined);
    return QD_OK;
}

qd_status qd_store_clear_history(qd_txn *txn, const char *session, const char *name, qd_error *err)
{
    bool existed = false;
    QD_TRY(qd_enter_session(txn, session, true, err));
    return qd_remove_record(txn, QD_RECORD_HISTORY, name, &existed, err);
}
