/* Reads the daemon's settings from the command line and the QUANTD_* environment variables. */
#ifndef QD_SERVER_OPTIONS_H
#define QD_SERVER_OPTIONS_H

#include <stdio.h>

#include "core/common.h"

/* Strings point into argv, the environment or the defaults, and are NULL if unset. Times are in seconds. */
typedef struct qd_options {
    const char *listen;
    const char *kernels;
    uint64_t threads;

    const char *store;
    const char *store_password_file;
    uint64_t store_connections;
    uint64_t max_sessions;
    uint64_t max_calibrators;
    uint64_t max_stored;
    double receipt_ttl;

    const char *token_file;
    const char *tls_cert;
    const char *tls_key;
    bool allow_no_token;
    const char *allow_hosts;

    uint64_t max_body;
    uint64_t max_stream;
    uint64_t max_memory;
    uint64_t weight_cache;
    uint64_t max_connections;
    uint64_t max_work;
    double queue_timeout;
    double client_timeout;
    uint64_t min_rate;
    double drain_timeout;

    unsigned log_format; /* A qd_log_format. */
    unsigned log_level;  /* A qd_log_level. */

    const char *backup;
    bool verify;
    bool health_check;
    bool version;
    bool help;
} qd_options;

/* A flag overrides its environment variable, which overrides the default. `argv[0]` is skipped. */
qd_status qd_options_read(int argc, char *const *argv, qd_options *out, qd_error *err);

void qd_options_print_help(FILE *out);

#endif
