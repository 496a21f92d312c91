/* The life of a store, which the process sees and routes do not. */
#ifndef QD_SERVER_STORE_OPEN_H
#define QD_SERVER_STORE_OPEN_H

#include "api/store.h"

typedef struct qd_store_options {
    const char *location; /* A file's path, "memory", or a postgresql:// URL. */
    size_t connections;   /* The most to keep open; 0 for the default. */
    /* Quotas, past which a write gets QD_FULL; 0 for none. */
    uint64_t max_sessions;
    uint64_t max_calibrators; /* In one session. */
    uint64_t max_stored_bytes;
    /* Told of trouble in the background, from any thread; may be NULL. */
    void (*warn)(void *state, const char *message);
    void *warn_state;
} qd_store_options;

/* Opens or creates the store, migrates it, and starts its sweeper. A newer or foreign one is refused, untouched.
 * The detail of a failure is one sentence, and holds no password. */
qd_status qd_store_open(const qd_store_options *options, qd_store **out, qd_error *err);

void qd_store_close(qd_store *store); /* Accepts NULL. No transaction or hold may be open. */

/* Copies the SQLite store at `location`, which a daemon may be using, to the new file `destination`. */
qd_status qd_store_backup(const char *location, const char *destination, qd_error *err);

typedef struct qd_store_stats {
    /* Since the store was opened. */
    uint64_t writes;
    uint64_t commits; /* Fewer than `writes` where they were grouped. */
    uint64_t failures;
    double commit_seconds;
    /* As last measured. */
    uint64_t sessions;
    uint64_t stored_bytes;
} qd_store_stats;

qd_store_stats qd_store_get_stats(qd_store *store); /* Never waits for the database. */

#endif
