/* The settings that the server gives a store, and the figures that it reads back for the metrics or from a check. */
#ifndef QD_SERVER_STORE_OPTIONS_H
#define QD_SERVER_STORE_OPTIONS_H

#include "core/common.h"

typedef struct qd_store_options {
    const char *location; /* A file's path, "memory", or a postgresql:// URL. */
    size_t connections;   /* The size of the connection pool; 0 for the driver's default. */
    /* A write that would exceed one of these quotas gets QD_FULL. 0 means no limit. */
    uint64_t max_sessions;
    uint64_t max_calibrators; /* In one session. */
    uint64_t max_stored_bytes;
    int64_t receipt_ms; /* How long a new receipt lasts; 0 for a day. */
    /* Is called, on any thread, when sweeping starts to fail or a read meets damaged data. May be NULL. */
    void (*warn)(void *state, const char *message);
    void *warn_state;
} qd_store_options;

typedef struct qd_store_stats {
    /* These count from the time when the store was opened. */
    _Atomic uint64_t writes;
    _Atomic uint64_t commits; /* This is below `writes` when writes have shared a commit, or have failed. */
    _Atomic uint64_t failures;
    _Atomic uint64_t commit_us;
    _Atomic uint64_t pool_waits,
        pool_wait_us;               /* Transactions that found no connection free, and how long they waited. */
    _Atomic uint64_t queue_wait_us; /* How long writes waited for another call's transaction on their session. */
    _Atomic uint64_t found_receipts;
    _Atomic uint64_t queued_writes; /* How many are now waiting or running in the queue of a session. */
    /* These totals may be out of date. They are measured when the store opens, at each sweep and at a ping, and
     * whenever a quota is checked. */
    _Atomic uint64_t sessions;
    _Atomic uint64_t stored_bytes;
    _Atomic uint64_t receipt_bytes; /* A part of `stored_bytes`. */
    _Atomic uint64_t disk_bytes;    /* This is measured only at the end of each sweep. */
} qd_store_stats;

typedef struct qd_verification {
    /* Is told of each damaged item, in one line. May be NULL. */
    void (*report)(const char *damage);
    /* The results. */
    bool has_checksums; /* False for a store from before checksums, of which only SQLite's structure is checked. */
    uint64_t records, receipts, bytes, damaged;
} qd_verification;

#endif
