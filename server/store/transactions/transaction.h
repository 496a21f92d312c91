/* Runs jobs in a transaction. A job is one call of a qd_store_work, after which the counts that it has changed are
 * checked against the quotas.
 *
 * Writes that wait for each other anyway share a commit. The first job is the leader, and those that join it are its
 * followers. Each follower runs in a savepoint, so that it may fail alone. A removal has no followers and is none,
 * because a write in the same commit could fill the disk and fail them both. */
#ifndef QD_SERVER_STORE_TRANSACTIONS_TRANSACTION_H
#define QD_SERVER_STORE_TRANSACTIONS_TRANSACTION_H

#include <semaphore.h>

#include "server/store/transactions/sql.h"

typedef struct qd_txn_job {
    qd_access access;
    const char *session; /* The session whose lock the job takes, or NULL. */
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
    /* For a queue's use. `next` may link the waiting jobs, and later links a leader to its followers. */
    struct qd_txn_job *next;
    sem_t is_done;
} qd_txn_job;

/* Where a leader finds its followers. `take` gives the next job if that is a QD_ACCESS_WRITE, and otherwise NULL. */
typedef struct qd_followers {
    qd_txn_job *(*take)(void *queue);
    void *queue;
} qd_followers;

/* Before this, set the `context` and `connection` of `txn`, and zero the rest. For QD_ACCESS_DIRECT it begins no
 * transaction. */
qd_status qd_txn_begin(qd_txn *txn, const qd_txn_job *leader, qd_error *err);

/* Runs the leader and any followers, and ends the transaction. Every one of them then has its results. `followers` may
 * be NULL. */
void qd_txn_run(qd_txn *txn, qd_txn_job *leader, const qd_followers *followers);

/* Writes any changes in `txn->session` to the database, and clears it. */
qd_status qd_txn_leave_session(qd_txn *txn, qd_error *err);

#endif
