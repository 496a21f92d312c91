/* The settings of a store, which come from the command line. */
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
    /* Is called on the sweeper's thread when sweeping starts to fail. May be NULL. */
    void (*warn)(void *state, const char *message);
    void *warn_state;
} qd_store_options;

#endif
