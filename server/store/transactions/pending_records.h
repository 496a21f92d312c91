/* Rows of the table `records` that a transaction has changed, and will write when it commits.
 *
 * The writers that share a commit often change the same calibrators. Each reads here what the one before it left, and
 * the database gets every row once. PostgreSQL would otherwise keep all the versions of each row until the commit, and
 * each writer would be slower than the last.
 *
 * A statement that reads or deletes records in a write must therefore look here first, or save what is pending. */
#ifndef QD_SERVER_STORE_TRANSACTIONS_PENDING_RECORDS_H
#define QD_SERVER_STORE_TRANSACTIONS_PENDING_RECORDS_H

#include "server/store/transactions/sql.h"

typedef struct qd_record_row {
    int64_t session;
    qd_record_kind kind;
    qd_record record;
    int64_t size; /* The stored bytes, with those of the blob. */
} qd_record_row;

/* Adds or replaces rows, and nothing else: the caller sees to versions, blobs and counts. Large rows are written at
 * once, and others are copied. `arena` is for scratch space. */
qd_status qd_write_records(qd_txn *txn, qd_arena *arena, const qd_record_row *rows, size_t count, qd_error *err);

/* The pending row of a record in the entered session, or NULL if the database has the truth about that record. */
const qd_record_row *qd_find_pending_record(const qd_txn *txn, qd_record_kind kind, const char *name);

/* Writes that row if there is one, which then is no longer pending. */
qd_status qd_settle_pending_record(qd_txn *txn, qd_record_kind kind, const char *name, qd_error *err);

/* Writes the pending rows. They stay pending, since a rollback to a savepoint may undo this. */
qd_status qd_save_pending_records(qd_txn *txn, qd_error *err);

/* Forgets the changes since `txn->pending.last_change` was `last_kept`. */
void qd_undo_pending_records(qd_txn *txn, const qd_record_change *last_kept);

void qd_free_pending_records(qd_txn *txn);

#endif
