/* The transactions that fixture.h wraps as single calls. */
#include "tests/server/store/fixture.h"

typedef struct call {
    const char *session, *name, *text, *headers;
    qd_record_kind kind;
    int64_t number;
    void *result;
} call;

static qd_status make_session_work(qd_txn *txn, void *state, qd_error *err)
{
    const call *asked = state;
    qd_session session;
    return qd_store_lock_session(txn, asked->session, true, asked->number, &session, err);
}

qd_status make_session(const char *session, int64_t ttl_seconds)
{
    return qd_store_write(store, session, make_session_work, &(call){session, .number = ttl_seconds}, &error);
}

static qd_status get_session_work(qd_txn *txn, void *state, qd_error *err)
{
    const call *asked = state;
    return qd_store_get_session(txn, asked->session, asked->result, err);
}

qd_status get_session(const char *session, qd_session *out)
{
    return qd_store_read(store, get_session_work, &(call){session, .result = out}, &error);
}

static qd_status use_session_work(qd_txn *txn, void *state, qd_error *err)
{
    return qd_store_use_session(txn, ((const call *)state)->session, err);
}

qd_status use_session(const char *session)
{
    return qd_store_read(store, use_session_work, &(call){.session = session}, &error);
}

static qd_status delete_session_work(qd_txn *txn, void *state, qd_error *err)
{
    return qd_store_delete_session(txn, ((const call *)state)->session, err);
}

qd_status delete_session(const char *session)
{
    return qd_store_remove(store, session, delete_session_work, &(call){.session = session}, &error);
}

static qd_status put_record_work(qd_txn *txn, void *state, qd_error *err)
{
    const call *asked = state;
    QD_TRY(make_session_work(txn, state, err));
    return qd_store_put_records(txn, arena, asked->kind, asked->session, asked->result, 1, err);
}

qd_status put_record(qd_record_kind kind, const char *session, qd_record *record)
{
    return qd_store_write(store, session, put_record_work, &(call){session, .kind = kind, .result = record}, &error);
}

qd_status put_calibrator(const char *session, const char *name, const char *state)
{
    return put_record(QD_RECORD_CALIBRATOR, session, &(qd_record){.name = name, .state = text_bytes(state)});
}

static qd_status get_record_work(qd_txn *txn, void *state, qd_error *err)
{
    const call *asked = state;
    return qd_store_get_record(txn, arena, asked->kind, asked->session, asked->name, true, asked->result, err);
}

qd_status get_record(qd_record_kind kind, const char *session, const char *name, qd_record *out)
{
    return qd_store_read(store, get_record_work, &(call){session, name, .kind = kind, .result = out}, &error);
}

static qd_status delete_record_work(qd_txn *txn, void *state, qd_error *err)
{
    const call *asked = state;
    return qd_store_delete_record(txn, asked->kind, asked->session, asked->name, err);
}

qd_status delete_record(qd_record_kind kind, const char *session, const char *name)
{
    return qd_store_remove(store, session, delete_record_work, &(call){session, name, .kind = kind}, &error);
}

static qd_status append_history_work(qd_txn *txn, void *state, qd_error *err)
{
    const call *asked = state;
    return qd_store_append_histories(txn, arena, asked->session,
                                     &(qd_record){asked->name, .state = text_bytes(asked->text)}, 1, err);
}

qd_status append_history(const char *session, const char *name, const char *text)
{
    return qd_store_write(store, session, append_history_work, &(call){session, name, .text = text}, &error);
}

static qd_status history_work(qd_txn *txn, void *state, qd_error *err)
{
    const call *asked = state;
    return qd_store_read_history(txn, arena, asked->session, asked->name, asked->result, err);
}

qd_bytes history_of(const char *session, const char *name)
{
    qd_bytes history = {0};
    OK(qd_store_read(store, history_work, &(call){session, name, .result = &history}, &error));
    return history;
}

static qd_status put_receipt_work(qd_txn *txn, void *state, qd_error *err)
{
    const call *asked = state;
    const qd_receipt receipt = {text_bytes("print"), 201, "text/plain", text_bytes(asked->text), asked->headers};
    QD_TRY(make_session_work(txn, state, err));
    return qd_store_put_receipt(txn, asked->session, asked->name, &receipt, err);
}

qd_status put_receipt(const char *session, const char *key, const char *body, const char *headers)
{
    return qd_store_write(store, session, put_receipt_work, &(call){session, key, .text = body, .headers = headers},
                          &error);
}

static qd_status get_receipt_work(qd_txn *txn, void *state, qd_error *err)
{
    const call *asked = state;
    return qd_store_get_receipt(txn, arena, asked->session, asked->name, asked->result, err);
}

qd_status get_receipt(const char *session, const char *key, qd_receipt *out)
{
    return qd_store_read(store, get_receipt_work, &(call){session, key, .result = out}, &error);
}

typedef struct chunk_call {
    qd_lease *lease;
    int64_t blob, index;
} chunk_call;

static qd_bytes chunk_of(const chunk_call *chunk)
{
    static uint64_t words[QD_CHUNK_BYTES / sizeof(uint64_t)];
    for (size_t i = 0; i < QD_COUNT(words); i++)
        words[i] = ((uint64_t)chunk->blob + ((uint64_t)chunk->index << 20) + i) * 0x9e3779b97f4a7c15;
    return (qd_bytes){(const uint8_t *)words, sizeof words};
}

static qd_status put_chunk_work(qd_txn *txn, void *state, qd_error *err)
{
    chunk_call *chunk = state;
    if (chunk->index == 0)
        QD_TRY(qd_store_create_blob(txn, chunk->lease, &chunk->blob, err));
    return qd_store_put_chunk(txn, chunk->blob, chunk->index, chunk_of(chunk), err);
}

qd_status stage_blob(qd_lease *lease, int chunks, int64_t *blob)
{
    chunk_call chunk = {.lease = lease};
    for (; chunk.index < chunks; chunk.index++)
        QD_TRY(qd_store_write(store, NULL, put_chunk_work, &chunk, &error));
    *blob = chunk.blob;
    return QD_OK;
}

static qd_status check_chunk_work(qd_txn *txn, void *state, qd_error *err)
{
    static uint8_t read[QD_CHUNK_BYTES];
    const chunk_call *chunk = state;
    QD_TRY(qd_store_get_chunk(txn, chunk->blob, chunk->index, read, sizeof read, err));
    if (memcmp(read, chunk_of(chunk).data, sizeof read) != 0)
        return qd_fail(err, QD_INTERNAL, NULL, "chunk %d has other bytes", (int)chunk->index);
    return QD_OK;
}

qd_status check_blob(int64_t blob, int chunks)
{
    for (chunk_call chunk = {.blob = blob}; chunk.index < chunks; chunk.index++)
        QD_TRY(qd_store_read(store, check_chunk_work, &chunk, &error));
    return QD_OK;
}

qd_status put_weight(const char *session, const char *name, int chunks, int64_t *blob)
{
    qd_lease *lease = NULL;
    QD_TRY(qd_store_begin_lease(store, &lease, &error));
    qd_status status = stage_blob(lease, chunks, blob);
    if (status == QD_OK)
        status = put_record(QD_RECORD_WEIGHT, session, &(qd_record){.name = name, .blob = *blob});
    qd_store_end_lease(lease);
    return status;
}
