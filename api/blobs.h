/* Reads and writes blobs, the bulk data of records, one chunk at a time. */
#ifndef QD_API_BLOBS_H
#define QD_API_BLOBS_H

#include "api/store.h"

/* Begins a lease that ends when `arena` is freed, so that a call's blobs are kept until its reply has been sent,
 * however the call ends. Do not free the arena inside a transaction. */
qd_status qd_lease_in_arena(qd_arena *arena, qd_store *store, qd_lease **out, qd_error *err);

typedef struct qd_chunk {
    int64_t blob;
    int64_t index;
    size_t size; /* A chunk that is missing, or has another size, gives QD_INTERNAL. */
    void *room;  /* The chunk's bytes are copied here. */
} qd_chunk;

/* Reads in a transaction of its own, so the blob needs a lease. Use this for a large blob: one long transaction would
 * keep SQLite's write-ahead log from being emptied. */
qd_status qd_read_chunk(qd_store *store, qd_chunk chunk, qd_error *err);

/* Gathers the chunks of any number of blobs, and commits them a few MiB at a time. No client sees a blob until a record
 * points to it. A blob that has no record by the time the writer ends is deleted by a later sweep. */
typedef struct qd_blob_writer qd_blob_writer;

/* The writer ends when `arena` is freed. Do not free the arena inside a transaction. */
qd_status qd_blob_writer_new(qd_arena *arena, qd_store *store, qd_blob_writer **out, qd_error *err);

/* Allocates in advance the buffer that writing `size` more bytes will need. That buffer is never over a few MiB. */
qd_status qd_blob_writer_reserve(qd_blob_writer *writer, size_t size, qd_error *err);

/* Sets `*room` to space for a chunk, which the caller must fill before it calls the writer again. If `*blob` is 0, the
 * writer creates a blob when it stores the chunk, and puts the id in `*blob`. That happens later, so the pointer must
 * stay valid until the next flush. */
qd_status qd_blob_writer_add(qd_blob_writer *writer, int64_t *blob, int64_t index, size_t size, uint8_t **room,
                             qd_error *err);

/* Both functions store all the chunks that are still in memory. qd_blob_writer_flush runs a transaction of its own, and
 * qd_blob_writer_flush_in uses `txn`. */
qd_status qd_blob_writer_flush(qd_blob_writer *writer, qd_error *err);
qd_status qd_blob_writer_flush_in(qd_txn *txn, void *state, qd_error *err); /* `state` is the writer. */

#endif
