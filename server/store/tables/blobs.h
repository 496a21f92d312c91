/* The tables `blobs` and `chunks`. A blob's row counts the records that point to it. blobs.c also implements the chunk
 * functions of api/store.h. */
#ifndef QD_SERVER_STORE_TABLES_BLOBS_H
#define QD_SERVER_STORE_TABLES_BLOBS_H

#include "server/store/transactions/sql.h"

/* These numbers are stored in the database, so they must not change. */
typedef enum qd_blob_stage {
    QD_BLOB_STAGED = 0, /* The blob still takes chunks. Its bytes count against the quota, but in no session. */
    /* A record has pointed to the blob, and only a history's blob may still gain chunks. Its bytes count in the size of
     * each record that points to it. */
    QD_BLOB_PUBLISHED = 1,
    QD_BLOB_DELETING = 2, /* The sweeper has deleted some of the blob's chunks, so no record may point to it. */
} qd_blob_stage;

/* Creates an empty blob. The sweeper deletes it unless this transaction also attaches it or leases it. */
qd_status qd_insert_blob(qd_txn *txn, int64_t *blob, qd_error *err);

/* Creates empty blobs that each count one record already. The caller must store those records. */
qd_status qd_insert_attached_blobs(qd_txn *txn, qd_arena *arena, int64_t *blobs, size_t count, qd_error *err);

/* The values of a row of `chunks`, with its checksum. */
typedef struct qd_chunk_row {
    qd_sql_argument values[4];
} qd_chunk_row;

qd_chunk_row qd_chunk_row_of(int64_t blob, int64_t index, qd_bytes bytes);

/* Stores chunks. The caller counts their bytes. */
qd_status qd_insert_chunks(qd_txn *txn, const qd_chunk_row *rows, size_t count, qd_error *err);

/* Appends all the chunks of a blob, in order. */
qd_status qd_join_chunks(qd_txn *txn, int64_t blob, qd_buffer *joined, qd_error *err);

/* These two take the ids of different blobs, as integer arguments. The first counts one more record that points to each
 * blob, and gives the blobs' sizes in bytes. The second counts one record fewer. */
qd_status qd_attach_blobs(qd_txn *txn, const qd_sql_argument *blobs, size_t count, int64_t *sizes, qd_error *err);
qd_status qd_detach_blobs(qd_txn *txn, const qd_sql_argument *blobs, size_t count, qd_error *err);

/* Like qd_detach_blobs. Does nothing if `blob` is 0. */
qd_status qd_detach_blob(qd_txn *txn, int64_t blob, qd_error *err);

#endif
