/* Gathers chunks, of any number of blobs, and commits them a few MiB at a time. Nothing is visible until a record
 * points to a blob, and what no record points to is swept away once the staging has ended. */
#ifndef QD_API_BLOBS_BLOB_WRITER_H
#define QD_API_BLOBS_BLOB_WRITER_H

#include "api/store.h"

typedef struct qd_blob_writer qd_blob_writer;

/* It ends when `arena` is freed, which must not be inside a transaction. */
qd_status qd_blob_writer_new(qd_arena *arena, qd_store *store, qd_blob_writer **out, qd_error *err);

/* Gives room for a chunk, to be filled before the next call. While `*blob` is 0, writing the chunk makes a blob and
 * sets it, so `blob` must stay valid. */
qd_status qd_blob_writer_add(qd_blob_writer *staging, int64_t *blob, int64_t index, size_t size, uint8_t **room,
                             qd_error *err);

/* Writes what is still in memory: in a transaction of its own, or in the caller's. */
qd_status qd_blob_writer_flush(qd_blob_writer *staging, qd_error *err);
qd_status qd_blob_writer_flush_in(qd_blob_writer *staging, qd_txn *txn, qd_error *err);

/* Takes a hold that lasts as `arena` does. */
qd_status qd_lease_in_arena(qd_arena *arena, qd_store *store, qd_lease **out, qd_error *err);

#endif
