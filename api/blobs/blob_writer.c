#include "api/blobs/blob_writer.h"

/* One transaction's worth: enough to spread the cost of a commit, and little enough that other writers hardly wait. */
enum { BATCH_BYTES = 4 << 20, BATCH_CHUNKS = 512 };

typedef struct pending_chunk {
    int64_t *blob;
    int64_t index;
    size_t offset, size;
} pending_chunk;

struct qd_blob_writer {
    qd_store *store;
    qd_lease *hold;
    qd_buffer bytes;
    size_t count;
    pending_chunk chunks[BATCH_CHUNKS];
};

static void end_hold(void *hold)
{
    qd_store_end_lease(hold);
}

qd_status qd_lease_in_arena(qd_arena *arena, qd_store *store, qd_lease **out, qd_error *err)
{
    QD_TRY(qd_store_begin_lease(store, out, err));
    return qd_arena_defer(arena, end_hold, *out, err);
}

qd_status qd_blob_writer_new(qd_arena *arena, qd_store *store, qd_blob_writer **out, qd_error *err)
{
    qd_blob_writer *staging = qd_arena_zeroed(arena, 1, sizeof(*staging), err);
    if (!staging)
        return qd_failure(err);
    staging->store = store;
    staging->bytes.arena = arena;
    *out = staging;
    return qd_lease_in_arena(arena, store, &staging->hold, err);
}

qd_status qd_blob_writer_add(qd_blob_writer *staging, int64_t *blob, int64_t index, size_t size, uint8_t **room,
                             qd_error *err)
{
    if (staging->count == BATCH_CHUNKS || staging->bytes.size + size > BATCH_BYTES)
        QD_TRY(qd_blob_writer_flush(staging, err));
    QD_TRY(qd_buffer_reserve(&staging->bytes, size, err));
    staging->chunks[staging->count++] = (pending_chunk){blob, index, staging->bytes.size, size};
    *room = staging->bytes.data + staging->bytes.size;
    staging->bytes.size += size;
    return QD_OK;
}

qd_status qd_blob_writer_flush_in(qd_blob_writer *staging, qd_txn *txn, qd_error *err)
{
    for (size_t i = 0; i < staging->count; i++) {
        const pending_chunk *chunk = &staging->chunks[i];
        if (*chunk->blob == 0)
            QD_TRY(qd_store_create_blob(txn, staging->hold, chunk->blob, err));
        const qd_bytes bytes = {staging->bytes.data + chunk->offset, chunk->size};
        QD_TRY(qd_store_put_chunk(txn, *chunk->blob, chunk->index, bytes, err));
    }
    staging->count = staging->bytes.size = 0;
    return QD_OK;
}

static qd_status write_batch(qd_txn *txn, void *staging, qd_error *err)
{
    return qd_blob_writer_flush_in(staging, txn, err);
}

qd_status qd_blob_writer_flush(qd_blob_writer *staging, qd_error *err)
{
    const qd_status status = qd_store_write(staging->store, write_batch, staging, err);
    /* Whether or not these chunks arrived, no record points to them: the call has changed nothing. */
    if (status == QD_OUTCOME_UNKNOWN)
        return qd_fail(err, QD_UNAVAILABLE, NULL,
                       "the store was lost during the upload; nothing changed, so send it again");
    return status;
}
