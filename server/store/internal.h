/* What the files of the store share above the driver. */
#ifndef QD_SERVER_STORE_INTERNAL_H
#define QD_SERVER_STORE_INTERNAL_H

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <string.h>

#include "api/limits.h"
#include "server/store/driver.h"
#include "server/store/open.h"

typedef struct qd_txn_job qd_txn_job;
typedef struct qd_use qd_use;

typedef struct qd_connection_pool {
    pthread_mutex_t mutex;
    pthread_cond_t has_room;
    qd_sql_connection *idle;
    size_t taken, limit;
} qd_connection_pool;

/* The one connection that writes, and the jobs that wait for it. */
typedef struct qd_writer {
    qd_sql_connection *connection; /* NULL on a shared database. */
    pthread_mutex_t mutex;
    qd_txn_job *first, *last;
    bool is_busy; /* A caller or the thread is running jobs. */
    pthread_t thread;
    bool is_running;
    sem_t has_work; /* Posted when the queue is left to the thread, or it is to stop. */
    _Atomic bool is_stopping;
} qd_writer;

typedef struct qd_sweeper {
    pthread_t thread;
    bool is_running;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    uint64_t requested, completed; /* Sweeps. */
    bool is_stopping;
} qd_sweeper;

/* Uses of sessions that are not yet in the database. */
typedef struct qd_uses {
    pthread_mutex_t mutex;
    qd_use *items;
    size_t count, capacity;
} qd_uses;

typedef struct qd_leases {
    pthread_mutex_t mutex;
    qd_lease *first;
} qd_leases;

struct qd_store {
    qd_store_options options; /* Without `location`. */
    qd_database *database;
    qd_connection_pool pool;
    qd_writer writer;
    qd_sweeper sweeper;
    qd_uses uses;
    qd_leases holds;

    _Atomic int64_t tight_until_ms; /* A write has lately been refused for lack of space. */
    _Atomic uint64_t next_shard;
    _Atomic uint64_t writes, commits, failures, commit_us, sessions, stored_bytes;

    /* Set through testing.h alone. */
    _Atomic int64_t skipped_ms;
    _Atomic int64_t steps_to_fault;
    _Atomic qd_status fault;
    _Atomic bool fault_persists;
};

/* The row of the session that a transaction is working on. Changes gather here, and are written once. */
typedef struct qd_session_row {
    int64_t id; /* 0 for none. Other tables refer to this, so a name that is used again inherits nothing. */
    char name[QD_MAX_SESSION_BYTES + 1];
    int64_t created_ms, ttl_seconds, expires_ms, calibrators, weights, size;
    bool is_locked, is_changed;
} qd_session_row;

struct qd_txn {
    qd_store *store;
    qd_sql_connection *connection;
    qd_access access;
    bool is_background; /* The store's own work. */
    int64_t now_ms;
    qd_session_row session;
    int64_t added_sessions, added_bytes; /* Not yet in `totals`. */
    size_t sent_bytes;
    bool leaves_garbage;
    /* After a statement has failed, the transaction may be gone: no other runs, whatever the work makes of it. */
    bool is_broken;
    qd_error breakage;
};

/* transaction.c */

struct qd_txn_job {
    qd_access access;
    bool is_background;
    qd_store_work work;
    void *state;
    qd_error *err;
    qd_status status;
    bool leaves_garbage;
    /* For the writer's queue. */
    qd_txn_job *next; /* In the queue, and then in its group. */
    sem_t is_done;
};

qd_status qd_run_in_background(qd_store *store, qd_access access, qd_store_work work, void *state, qd_error *err);

/* The three parts of a transaction. `txn` needs only its store and connection to begin, and may run several jobs. */
qd_status qd_txn_begin(qd_txn *txn, const qd_txn_job *first, qd_error *err);
void qd_txn_run(qd_txn *txn, qd_txn_job *job);
qd_status qd_txn_commit(qd_txn *txn, qd_error *err);

/* Runs `job` as a transaction of its own. */
void qd_txn_run_alone(qd_txn *txn, qd_txn_job *job);

/* sql.c */

static inline qd_sql_argument qd_sql_int(int64_t value)
{
    return (qd_sql_argument){.type = QD_SQL_INTEGER, .integer = value};
}

static inline qd_sql_argument qd_sql_text(const char *text)
{
    return (qd_sql_argument){.type = QD_SQL_TEXT, .bytes = {(const uint8_t *)text, strlen(text)}};
}

static inline qd_sql_argument qd_sql_bytes(qd_bytes bytes)
{
    return (qd_sql_argument){.type = QD_SQL_BYTES,
                             .bytes = {bytes.size ? bytes.data : (const uint8_t *)"", bytes.size}};
}

/* Only a literal compiles as `text`, so nothing that a client sent can become SQL. */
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

int64_t qd_column_int(qd_txn *txn, int column);
qd_status qd_column_view(qd_txn *txn, int column, qd_bytes *out, qd_error *err); /* Lasts as long as the row. */
qd_status qd_column_bytes(qd_txn *txn, int column, qd_arena *arena, qd_bytes *out, qd_error *err);
qd_status qd_column_text(qd_txn *txn, int column, qd_arena *arena, const char **out, qd_error *err);

/* thread.c */

/* Starts a thread that calls `run(store)`, and takes no signal. */
qd_status qd_start_store_thread(qd_store *store, void *(*run)(void *store), pthread_t *out, qd_error *err);

/* testing.c */

qd_status qd_injected_fault(const qd_txn *txn, qd_error *err);

/* pool.c and writer.c: the two ways to get a job onto a connection. */

void qd_connection_pool_run(qd_store *store, qd_txn_job *job);
void qd_connection_pool_drain(qd_store *store); /* Closes the idle connections. */
qd_status qd_writer_start(qd_store *store, qd_error *err);
void qd_writer_stop(qd_store *store); /* Once nobody calls any more. */
void qd_writer_run(qd_store *store, qd_txn_job *job);

/* sessions.c */

/* Makes `name` the transaction's session, or gives QD_NOT_FOUND. */
qd_status qd_enter_session(qd_txn *txn, const char *name, bool lock, qd_error *err);
/* The same by id, locked, even if it has expired. `txn->session.id` is 0 if it has been deleted. */
qd_status qd_enter_session_by_id(qd_txn *txn, int64_t id, qd_error *err);
qd_status qd_leave_session(qd_txn *txn, qd_error *err);
void qd_resize_session(qd_txn *txn, int64_t added_bytes);
/* Takes the session's name away, and leaves what it holds to the sweeper. */
qd_status qd_retire_session(qd_txn *txn, qd_error *err);
int64_t qd_expiry(int64_t used_ms, int64_t ttl_seconds);

/* uses.c */

void qd_note_use(qd_txn *txn);
int64_t qd_noted_use(qd_store *store, int64_t session); /* Its time, or 0. */
qd_status qd_record_uses(qd_store *store, qd_error *err);

/* totals.c */

qd_status qd_update_totals(qd_txn *txn, qd_error *err); /* Fails if the transaction has broken a quota. */
qd_status qd_measure_totals(qd_txn *txn, qd_error *err);

/* blobs.c */

/* These numbers are stored. */
typedef enum qd_blob_stage {
    QD_BLOB_STAGED = 0,    /* Takes chunks, and counts in the totals by itself. */
    QD_BLOB_PUBLISHED = 1, /* Counts as part of each record that points to it. */
    QD_BLOB_DOOMED = 2,    /* The sweeper has begun on it. */
} qd_blob_stage;

qd_status qd_attach_blob(qd_txn *txn, int64_t blob, int64_t *size, qd_error *err);
qd_status qd_detach_blob(qd_txn *txn, int64_t blob, qd_error *err); /* Accepts 0. */

/* holds.c */

qd_status qd_lease_blob(qd_txn *txn, qd_lease *hold, int64_t blob, qd_error *err);
qd_status qd_renew_leases(qd_store *store, qd_error *err); /* Removes the ended ones, and renews the others. */
void qd_free_leases(qd_store *store);

/* sweep.c and sweeper.c */

typedef struct qd_sweep {
    int64_t step_rows; /* The most to delete in one transaction. */
    uint64_t swept_bytes;
} qd_sweep;

enum { QD_SWEEP_ROWS = 64 };

qd_status qd_sweep_step(qd_store *store, qd_sweep *sweep, bool *has_more, qd_error *err);
/* On a shared database, waits until no other process is doing work of its own that locks several sessions. */
qd_status qd_take_sweepers_turn(qd_txn *txn, qd_error *err);

qd_status qd_sweeper_start(qd_store *store, qd_error *err);
void qd_sweeper_stop(qd_store *store);
void qd_sweeper_wake(qd_store *store);
bool qd_sweeper_wait(qd_store *store, int64_t most_ms); /* For the sweeps asked for so far. */

#endif
