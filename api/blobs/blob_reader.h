/* Reads the chunks of a blob whose record says how large each chunk is. */
#ifndef QD_API_BLOBS_BLOB_READER_H
#define QD_API_BLOBS_BLOB_READER_H

#include "api/store.h"

typedef struct qd_chunk {
    int64_t blob;
    int64_t index;
    size_t size; /* A chunk that is missing, or has another size, gives QD_INTERNAL. */
    void *room;  /* The chunk's bytes are copied here. */
} qd_chunk;

/* Reads in the caller's transaction. If that transaction also read the blob's record, no lease is needed. */
qd_status qd_read_chunk_in(qd_txn *txn, qd_chunk chunk, qd_error *err);

/* Reads in a transaction of its own, so the blob needs a lease. Use this for a large blob: one long transaction would
 * keep SQLite's write-ahead log from being emptied. */
qd_status qd_read_chunk(qd_store *store, qd_chunk chunk, qd_error *err);

#endif
