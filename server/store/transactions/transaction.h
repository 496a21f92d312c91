/* Begins a transaction, runs jobs in it, and ends it. A job is one call of a qd_store_work, after which the counts that
 * it has changed are saved and checked against the quotas. */
#ifndef QD_SERVER_STORE_TRANSACTIONS_TRANSACTION_H
#define QD_SERVER_STORE_TRANSACTIONS_TRANSACTION_H

#include <semaphore.h>

#include "server/store/transactions/sql.h"

typedef struct qd_txn_job {
    qd_access access;
    bool uses_reserve;
    bool is_background;
    qd_store_work work;
    void *state;
    /* The job's results. */
    qd_status status;
    qd_error *err;
    bool needs_sweep;
    qd_limit limit;
    int64_t added_bytes;
    /* Only writer.c uses these. `next` links the waiting jobs, and later the jobs that share a commit. */
    struct qd_txn_job *next;
    sem_t is_done;
} qd_txn_job;

/* Before qd_txn_begin, set the `context` and `connection` of `txn`, and zero the rest. qd_txn_run may then be called
 * for several jobs, starting with `first`. */
qd_status qd_txn_begin(qd_txn *txn, const qd_txn_job *first, qd_error *err);
void qd_txn_run(qd_txn *txn, qd_txn_job *job);

/* Commits if the first job is a write or a removal that has succeeded, and otherwise rolls back. A failed commit fails
 * that job. Does nothing for QD_ACCESS_DIRECT, which began no transaction. */
void qd_txn_end(qd_txn *txn, qd_txn_job *first);

/* Writes any changes in `txn->session` to the database, and clears it. */
qd_status qd_txn_leave_session(qd_txn *txn, qd_error *err);

/* Reads the counts of sessions and bytes into the stats. This is a qd_store_work that ignores `state`. */
qd_status qd_measure_totals(qd_txn *txn, void *state, qd_error *err);

#endif
