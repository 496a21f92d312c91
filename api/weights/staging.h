/* Gathers chunks, of any number of blobs, and commits them a few MiB at a time. Nothing is visible until a record
 * points to a blob, and what no record points to is swept away once the staging has ended. */
#ifndef QD_API_WEIGHTS_STAGING_H
#define QD_API_WEIGHTS_STAGING_H

#include "api/store.h"

typedef struct qd_staging qd_staging;

/* It ends when `arena` is freed, which must not be inside a transaction. */
qd_status qd_staging_new(qd_arena *arena, qd_store *store, qd_staging **out, qd_error *err);

/* Gives room for a chunk, to be filled before the next call. While `*blob` is 0, writing the chunk makes a blob and
 * sets it, so `blob` must stay valid. */
qd_status qd_staging_add(qd_staging *staging, int64_t *blob, int64_t index, size_t size, uint8_t **room, qd_error *err);

/* Writes what is still in memory: in a transaction of its own, or in the caller's. */
qd_status qd_staging_flush(qd_staging *staging, qd_error *err);
qd_status qd_staging_write(qd_staging *staging, qd_txn *txn, qd_error *err);

/* Takes a hold that lasts as `arena` does. */
qd_status qd_hold_in_arena(qd_arena *arena, qd_store *store, qd_hold **out, qd_error *err);

#endif
