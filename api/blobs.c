#include "api/blobs.h"

static void end_lease(void *lease)
{
    qd_store_end_lease(lease);
}

qd_status qd_lease_in_arena(qd_arena *arena, qd_store *store, qd_lease **out, qd_error *err)
{
    QD_TRY(qd_store_begin_lease(store, out, err));
    return qd_arena_defer(arena, end_lease, *out, err);
}

static qd_status read_one(qd_txn *txn, void *state, qd_error *err)
{
    const qd_chunk *chunk = state;
    return qd_store_get_chunk(txn, chunk->blob, chunk->index, chunk->room, chunk->size, err);
}

qd_status qd_read_chunk(qd_store *store, qd_chunk chunk, qd_error *err)
{
    return qd_store_read(store, read_one, &chunk, err);
}

/* A transaction takes at most this much: enough to spread the cost of a commit, yet other writers hardly wait. */
enum { BATCH_BYTES = 4 << 20, BATCH_CHUNKS = 512 };

typedef struct pending_chunk {
    int64_t *blob;
    int64_t index;
    size_t offset, size;
} pending_chunk;

struct qd_blob_writer {
    qd_store *store;
    qd_lease *lease;
    qd_buffer bytes;
    size_t count;
    pending_chunk chunks[BATCH_CHUNKS];
};

qd_status qd_blob_writer_new(qd_arena *arena, qd_store *store, qd_blob_writer **out, qd_error *err)
{
    qd_blob_writer *writer = QD_TRY_NEW(qd_arena_zeroed(arena, 1, sizeof(*writer), err));
    writer->store = store;
    writer->bytes.arena = arena;
    *out = writer;
    return qd_lease_in_arena(arena, store, &writer->lease, err);
}

qd_status qd_blob_writer_reserve(qd_blob_writer *writer, size_t size, qd_error *err)
{
    return qd_buffer_reserve(&writer->bytes, qd_min_size(size, BATCH_BYTES - writer->bytes.size), err);
}

qd_status qd_blob_writer_add(qd_blob_writer *writer, int64_t *blob, int64_t index, size_t size, uint8_t **room,
                             qd_error *err)
{
    if (writer->count == BATCH_CHUNKS || writer->bytes.size + size > BATCH_BYTES)
        QD_TRY(qd_blob_writer_flush(writer, err));
    QD_TRY(qd_buffer_reserve(&writer->bytes, size, err));
    writer->chunks[writer->count++] = (pending_chunk){blob, index, writer->bytes.size, size};
    *room = writer->bytes.data + writer->bytes.size;
    writer->bytes.size += size;
    return QD_OK;
}

qd_status qd_blob_writer_flush_in(qd_txn *txn, void *state, qd_error *err)
{
    qd_blob_writer *writer = state;
    for (size_t i = 0; i < writer->count; i++) {
        const pending_chunk *chunk = &writer->chunks[i];
        if (*chunk->blob == 0)
            QD_TRY(qd_store_create_blob(txn, writer->lease, chunk->blob, err));
        const qd_bytes bytes = {writer->bytes.data + chunk->offset, chunk->size};
        QD_TRY(qd_store_put_chunk(txn, *chunk->blob, chunk->index, bytes, err));
    }
    writer->count = writer->bytes.size = 0;
    return QD_OK;
}

qd_status qd_blob_writer_flush(qd_blob_writer *writer, qd_error *err)
{
    const qd_status status = qd_store_write(writer->store, NULL, qd_blob_writer_flush_in, writer, err);
    /* No record points to these chunks yet, so whether or not they were committed, the client's data is unchanged. */
    if (status == QD_OUTCOME_UNKNOWN)
        return qd_fail(err, QD_UNAVAILABLE, NULL,
                       "the store was lost during the upload; nothing changed, so send it again");
    return status;
}
