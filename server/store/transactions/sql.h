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
    int64_t created_ms, ttl_seconds, expires_ms, counts[QD_SESSION_COUNTS];
    int64_t size, receipt_size; /* The second is a part of the first. */
    bool is_locked, is_changed;
} qd_session_row;

/* The running counts that the table `totals` has, or a change to them. */
typedef struct qd_totals {
    int64_t sessions, bytes, receipt_bytes;
} qd_totals;

typedef struct qd_record_change qd_record_change;

/* pending_records.h has the functions for this. */
typedef struct qd_pending_records {
    qd_arena *arena; /* NULL until a row is pending. */
    size_t bytes;    /* Of all the rows that have been copied, whether or not they are still pending. */
    void *tree;      /* For tsearch. It has a slot for each record, and the slots also form a list. */
    struct qd_record_slot *first_slot, *last_slot;
    size_t slot_count;
    const qd_record_change *last_change;
} qd_pending_records;

struct qd_txn {
    qd_txn_context *context;
    qd_sql_connection *connection;
    bool is_background; /* The store runs this transaction for itself, and not for a request. */
    int64_t now_ms;
    qd_session_row session;
    qd_pending_records pending;
    qd_totals added;   /* What the running job has added. */
    qd_totals unsaved; /* What the jobs that have succeeded added. It is written just before the commit. */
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
#define QD_SQL(txn, err, text, ...) qd_sql_run((txn), &(qd_statement){"" text, QD_SQL_ARGUMENTS(__VA_ARGS__)}, (err))
#define QD_SQL_PLAIN(txn, err, text) qd_sql_run((txn), &(qd_statement){"" text, .argument_count = 0}, (err))

qd_status qd_sql_run(qd_txn *txn, const qd_statement *statement, qd_error *err);
qd_status qd_sql_next_row(qd_txn *txn, qd_error *err);
qd_status qd_sql_new_ids(qd_txn *txn, int64_t *ids, size_t count, qd_error *err);

/* The same work for each of many rows of values. SQLite runs in this process, and has no arrays, so it runs `for_one`
 * for each row. PostgreSQL costs a round trip for each statement, so it runs `for_all` once for each megabyte of rows.
 * Both are string literals. Their first arguments are `arguments`, and the columns of `rows` follow: as values, or for
 * `for_all` as arrays. */
typedef struct qd_sql_batch {
    const char *for_one, *for_all;
    const qd_sql_argument *arguments;
    size_t argument_count;
    const qd_sql_argument *rows;
    size_t row_count, row_width;
    /* For a query, which finds at most one result for each row, and whose first column is an integer other than 0. This
     * is called with each result as the current row. `place` is the number of the row that found it. */
    qd_status (*take)(qd_txn *txn, size_t place, void *state, qd_error *err);
    void *state;
} qd_sql_batch;

qd_status qd_sql_run_batch(qd_txn *txn, const qd_sql_batch *batch, qd_error *err);

/* Makes the `for_all` of a query, in which `given.key` stands for an element of the array `keys`. It gives a row for
 * each key, in order, with nulls where nothing was found. OFFSET 0 forces one lookup in the index for each key. Without
 * it, statistics that are out of date could make the planner compare every key with every row. */
#define QD_SQL_FOR_EACH_KEY(keys, query)                                                                               \
    "SELECT found.* FROM unnest(" keys ") WITH ORDINALITY AS given (key, place) "                                      \
    "LEFT JOIN LATERAL (" query " OFFSET 0) AS found ON true ORDER BY given.place"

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
