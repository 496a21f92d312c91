/* An open transaction, and the functions that run statements in it and read their rows, on either database. */
#ifndef QD_SERVER_STORE_TRANSACTIONS_SQL_H
#define QD_SERVER_STORE_TRANSACTIONS_SQL_H

#include <string.h>

#include "api/clock.h"
#include "api/limits.h"
#include "api/store.h"
#include "server/store/drivers/driver.h"
#include "server/store/options.h"
#include "server/store/transactions/shortage.h"
#include "server/store/transactions/sweep_requests.h"
#include "server/store/transactions/uses.h"
#include "server/store/transactions/visits.h"

/* What all the transactions of one store share. */
typedef struct qd_txn_context {
    qd_store_options options; /* `location` is NULL here, because the caller's string may not last. */
    qd_database *database;
    qd_uses uses;
    qd_visits visits;
    qd_sweep_requests sweeps;
    qd_shortage shortage;
    _Atomic uint64_t next_totals_shard;
    qd_store_stats stats;

    /* Only tests set these, through testing.h. */
    _Atomic int64_t skipped_ms;
    _Atomic int64_t steps_to_fault;
    _Atomic qd_status fault;
    _Atomic bool fault_persists;
} qd_txn_context;

/* The time by this process's steady clock, which a test may have moved. */
static inline int64_t qd_local_time_ms(const qd_txn_context *context)
{
    return qd_steady_ms() + context->skipped_ms;
}

/* The columns in which a session's row counts its records. */
typedef enum qd_session_count {
    QD_NOT_COUNTED = -1,
    QD_CALIBRATOR_COUNT,
    QD_WEIGHT_COUNT,
    QD_SESSION_COUNTS
} qd_session_count;

/* A copy of the row of the session that a transaction is working on. Changes gather in the copy, so that one UPDATE
 * saves them all. */
typedef struct qd_session_row {
    /* 0 if there is no session. Other tables refer to the id, so a new session with an old name starts empty. */
    int64_t id;
    char name[QD_MAX_SESSION_BYTES + 1];
    int64_t created_ms, ttl_seconds, expires_ms, counts[QD_SESSION_COUNTS], size;
    bool is_locked, is_changed;
} qd_session_row;

struct qd_txn {
    qd_txn_context *context;
    qd_sql_connection *connection;
    bool is_background; /* The store runs this transaction for itself, and not for a request. */
    int64_t now_ms;
    qd_session_row session;
    int64_t added_sessions, added_bytes; /* These are added to the table `totals` when the job ends. */
    /* The bytes of text and binary arguments so far, which bound a group commit. */
    size_t sent_bytes;
    qd_limit limit;   /* What was exceeded, if the job fails with QD_FULL. */
    bool needs_sweep; /* The job has left rows for the sweeper to delete. */
    /* The error of a statement that has failed; its status is QD_OK if none has. The failure may have made the database
     * abort the transaction, so the job's later statements fail with the same error, even if it ignored the first. */
    qd_error breakage;
};

/* Runs a statement up to its first row. The macro compiles only if `text` is a string literal, so nothing that a client
 * sent can become SQL. */
#define QD_SQL(txn, err, text, ...)                                                                                    \
    qd_sql_run(                                                                                                        \
        (txn),                                                                                                         \
        &(qd_statement){"" text, (qd_sql_argument[]){__VA_ARGS__}, QD_COUNT(((qd_sql_argument[]){__VA_ARGS__}))},      \
        (err))
#define QD_SQL_PLAIN(txn, err, text) qd_sql_run((txn), &(qd_statement){"" text, NULL, 0}, (err))

qd_status qd_sql_run(qd_txn *txn, const qd_statement *statement, qd_error *err);
qd_status qd_sql_next_row(qd_txn *txn, qd_error *err);
qd_status qd_sql_new_id(qd_txn *txn, int64_t *id, qd_error *err);

static inline bool qd_sql_has_row(const qd_txn *txn)
{
    return txn->connection->has_row;
}

/* These read a column of the current row. What qd_column_view gives is valid until the next row or statement.
 * qd_column_bytes and qd_column_text copy the value into `arena`. */
int64_t qd_column_int(qd_txn *txn, int column);
qd_status qd_column_view(qd_txn *txn, int column, qd_bytes *out, qd_error *err);
qd_status qd_column_bytes(qd_txn *txn, int column, qd_arena *arena, qd_bytes *out, qd_error *err);
qd_status qd_column_text(qd_txn *txn, int column, qd_arena *arena, const char **out, qd_error *err);

/* Fails because `what` does not match its checksum, and logs that, since a reply that has begun can only be cut off. */
qd_status qd_found_damage(const qd_txn *txn, const char *what, qd_error *err);

/* Fails with the error of an earlier statement of this transaction, if one has failed. */
qd_status qd_sql_check_unbroken(const qd_txn *txn, qd_error *err);

/* Counts one statement or commit, and fails if a test has chosen it with qd_store_fail_step. */
qd_status qd_injected_fault(const qd_txn *txn, qd_error *err);

#endif
