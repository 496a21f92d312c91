#include "api/blobs/blob_reader.h"

qd_status qd_read_chunk_in(qd_txn *txn, qd_chunk chunk, qd_error *err)
{
    return qd_store_get_chunk(txn, chunk.blob, chunk.index, chunk.room, chunk.size, err);
}

static qd_status read_one(qd_txn *txn, void *chunk, qd_error *err)
{
    return qd_read_chunk_in(txn, *(const qd_chunk *)chunk, err);
}

qd_status qd_read_chunk(qd_store *store, qd_chunk chunk, qd_error *err)
{
    return qd_store_read(store, read_one, &chunk, err);
}
