#include "server/store/tables/blobs.h"

#include "server/store/drivers/checksums.h"

#define CHUNK_COLUMNS "number, bytes, " QD_STORED_CHUNK_CHECKSUM

static qd_status swept_away(qd_error *err)
{
    return qd_fail(err, QD_UNAVAILABLE, NULL,
                   "the store was out of reach for so long that it discarded the start of this upload; send it again");
}

qd_status qd_insert_blob(qd_txn *txn, int64_t *blob, qd_error *err)
{
    QD_TRY(qd_sql_new_ids(txn, blob, 1, err));
    return QD_SQL(txn, err, "INSERT INTO blobs (id, stage, records, size) VALUES ($1, $2, 0, 0)", qd_sql_int(*blob),
                  qd_sql_int(QD_BLOB_STAGED));
}

qd_status qd_insert_attached_blobs(qd_txn *txn, qd_arena *arena, int64_t *blobs, size_t count, qd_error *err)
{
    QD_TRY(qd_sql_new_ids(txn, blobs, count, err));
    qd_sql_argument *rows = QD_TRY_NEW(qd_arena_alloc(arena, count, sizeof *rows, err));
    for (size_t i = 0; i < count; i++)
        rows[i] = qd_sql_int(blobs[i]);
    const qd_sql_batch batch = {"INSERT INTO blobs (id, stage, records, size) VALUES ($2, $1, 1, 0)",
                                "INSERT INTO blobs (id, stage, records, size) SELECT unnest($2), $1, 1, 0",
                                QD_SQL_ARGUMENTS(qd_sql_int(QD_BLOB_PUBLISHED)),
                                .rows = rows,
                                count,
                                1};
    return qd_sql_run_batch(txn, &batch, err);
}

qd_chunk_row qd_chunk_row_of(int64_t blob, int64_t index, qd_bytes bytes)
{
    return (qd_chunk_row){
        {qd_sql_int(blob), qd_sql_int(index), qd_sql_bytes(bytes), qd_sql_int(qd_chunk_checksum(blob, index, bytes))}};
}

qd_status qd_insert_chunks(qd_txn *txn, const qd_chunk_row *rows, size_t count, qd_error *err)
{
    const qd_sql_batch batch = {
        "INSERT INTO chunks (blob, number, bytes, checksum) VALUES ($1, $2, $3, $4)",
        "INSERT INTO chunks (blob, number, bytes, checksum) SELECT * FROM unnest($1, $2, $3, $4)",
        .rows = (const qd_sql_argument *)rows, count, QD_COUNT(rows->values)};
    return qd_sql_run_batch(txn, &batch, err);
}

qd_status qd_store_put_chunk(qd_txn *txn, int64_t blob, int64_t index, qd_bytes bytes, qd_error *err)
{
    if (bytes.size > QD_CHUNK_BYTES)
        return qd_fail(err, QD_INTERNAL, NULL, "a chunk of %zu bytes is larger than QD_CHUNK_BYTES", bytes.size);
    QD_TRY(QD_SQL(txn, err, "UPDATE blobs SET size = size + $2 WHERE id = $1 AND stage = $3", qd_sql_int(blob),
                  qd_sql_int((int64_t)bytes.size), qd_sql_int(QD_BLOB_STAGED)));
    if (txn->connection->changed_rows == 0)
        return swept_away(err);
    txn->added.bytes += (int64_t)bytes.size;
    const qd_chunk_row row = qd_chunk_row_of(blob, index, bytes);
    return qd_insert_chunks(txn, &row, 1, err);
}

/* Gives the bytes of the current row of a statement that selects CHUNK_COLUMNS. */
static qd_status read_chunk(qd_txn *txn, int64_t blob, qd_bytes *out, qd_error *err)
{
    QD_TRY(qd_column_view(txn, 1, out, err));
    if (qd_chunk_checksum(blob, qd_column_int(txn, 0), *out) != qd_column_int(txn, 2))
        return qd_found_damage(txn, "the data of a weight or a calibrator", err);
    return QD_OK;
}

qd_status qd_store_get_chunk(qd_txn *txn, int64_t blob, int64_t index, void *out, size_t size, qd_error *err)
{
    QD_TRY(QD_SQL(txn, err, "SELECT " CHUNK_COLUMNS " FROM chunks WHERE blob = $1 AND number = $2", qd_sql_int(blob),
                  qd_sql_int(index)));
    qd_bytes chunk = {0};
    if (qd_sql_has_row(txn))
        QD_TRY(read_chunk(txn, blob, &chunk, err));
    if (!chunk.data || chunk.size != size)
        return qd_fail(err, QD_INTERNAL, NULL, "a part of the stored data is missing; send the data again");
    if (size > 0)
        memcpy(out, chunk.data, size);
    return QD_OK;
}

qd_status qd_join_chunks(qd_txn *txn, int64_t blob, qd_buffer *joined, qd_error *err)
{
    QD_TRY(QD_SQL(txn, err, "SELECT " CHUNK_COLUMNS " FROM chunks WHERE blob = $1 ORDER BY number", qd_sql_int(blob)));
    while (qd_sql_has_row(txn)) {
        qd_bytes chunk;
        QD_TRY(read_chunk(txn, blob, &chunk, err));
        QD_TRY(qd_buffer_append(joined, chunk.data, chunk.size, err));
        QD_TRY(qd_sql_next_row(txn, err));
    }
    return QD_OK;
}

typedef struct attachment {
    int64_t *sizes;
    size_t usable_count;
} attachment;

static qd_status take_blob(qd_txn *txn, size_t place, void *state, qd_error *err)
{
    (void)err;
    attachment *found = state;
    const int64_t stage = qd_column_int(txn, 1);
    found->sizes[place] = qd_column_int(txn, 2);
    found->usable_count += stage != QD_BLOB_DELETING;
    if (stage == QD_BLOB_STAGED)
        txn->added.bytes -= found->sizes[place];
    return QD_OK;
}

qd_status qd_attach_blobs(qd_txn *txn, const qd_sql_argument *blobs, size_t count, int64_t *sizes, qd_error *err)
{
    attachment found = {sizes, 0};
    const qd_sql_batch lock = {
        "SELECT id, stage, size FROM blobs WHERE id = $1 FOR UPDATE",
        QD_SQL_FOR_EACH_KEY("$1", "SELECT id, stage, size FROM blobs WHERE id = given.key FOR UPDATE"),
        .rows = blobs,
        count,
        1,
        take_blob,
        &found};
    QD_TRY(qd_sql_run_batch(txn, &lock, err));
    if (found.usable_count < count)
        return swept_away(err);
    const qd_sql_batch publish = {"UPDATE blobs SET stage = $1, records = records + 1 WHERE id = $2",
                                  "UPDATE blobs SET stage = $1, records = records + 1 WHERE id = ANY($2)",
                                  QD_SQL_ARGUMENTS(qd_sql_int(QD_BLOB_PUBLISHED)),
                                  .rows = blobs,
                                  count,
                                  1};
    return qd_sql_run_batch(txn, &publish, err);
}

qd_status qd_detach_blobs(qd_txn *txn, const qd_sql_argument *blobs, size_t count, qd_error *err)
{
    txn->needs_sweep |= count > 0;
    const qd_sql_batch batch = {"UPDATE blobs SET records = records - 1 WHERE id = $1",
                                "UPDATE blobs SET records = records - 1 WHERE id = ANY($1)", .rows = blobs, count, 1};
    return qd_sql_run_batch(txn, &batch, err);
}

qd_status qd_detach_blob(qd_txn *txn, int64_t blob, qd_error *err)
{
    const qd_sql_argument id = qd_sql_int(blob);
    return blob == 0 ? QD_OK : qd_detach_blobs(txn, &id, 1, err);
}
