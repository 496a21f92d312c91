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
    QD_TRY(qd_sql_new_id(txn, blob, err));
    return QD_SQL(txn, err, "INSERT INTO blobs (id, stage, records, size) VALUES ($1, $2, 0, 0)", qd_sql_int(*blob),
                  qd_sql_int(QD_BLOB_STAGED));
}

qd_status qd_insert_chunk(qd_txn *txn, int64_t blob, int64_t index, qd_bytes bytes, qd_error *err)
{
    return QD_SQL(txn, err, "INSERT INTO chunks (blob, number, bytes, checksum) VALUES ($1, $2, $3, $4)",
                  qd_sql_int(blob), qd_sql_int(index), qd_sql_bytes(bytes),
                  qd_sql_int(qd_chunk_checksum(blob, index, bytes)));
}

qd_status qd_store_put_chunk(qd_txn *txn, int64_t blob, int64_t index, qd_bytes bytes, qd_error *err)
{
    if (bytes.size > QD_CHUNK_BYTES)
        return qd_fail(err, QD_INTERNAL, NULL, "a chunk of %zu bytes is larger than QD_CHUNK_BYTES", bytes.size);
    QD_TRY(QD_SQL(txn, err, "UPDATE blobs SET size = size + $2 WHERE id = $1 AND stage = $3", qd_sql_int(blob),
                  qd_sql_int((int64_t)bytes.size), qd_sql_int(QD_BLOB_STAGED)));
    if (txn->connection->changed_rows == 0)
        return swept_away(err);
    txn->added_bytes += (int64_t)bytes.size;
    return qd_insert_chunk(txn, blob, index, bytes, err);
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

qd_status qd_attach_blob(qd_txn *txn, int64_t blob, int64_t *size, qd_error *err)
{
    QD_TRY(QD_SQL(txn, err, "SELECT stage, size FROM blobs WHERE id = $1 FOR UPDATE", qd_sql_int(blob)));
    if (!qd_sql_has_row(txn) || qd_column_int(txn, 0) == QD_BLOB_DELETING)
        return swept_away(err);
    *size = qd_column_int(txn, 1);
    if (qd_column_int(txn, 0) == QD_BLOB_STAGED)
        txn->added_bytes -= *size;
    return QD_SQL(txn, err, "UPDATE blobs SET stage = $2, records = records + 1 WHERE id = $1", qd_sql_int(blob),
                  qd_sql_int(QD_BLOB_PUBLISHED));
}

qd_status qd_detach_blob(qd_txn *txn, int64_t blob, qd_error *err)
{
    if (blob == 0)
        return QD_OK;
    txn->needs_sweep = true;
    return QD_SQL(txn, err, "UPDATE blobs SET records = records - 1 WHERE id = $1", qd_sql_int(blob));
}
