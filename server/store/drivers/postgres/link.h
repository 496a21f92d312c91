/* One libpq connection, with a timeout on every wait for the server. */
#ifndef QD_SERVER_STORE_DRIVERS_POSTGRES_LINK_H
#define QD_SERVER_STORE_DRIVERS_POSTGRES_LINK_H

#include <libpq-fe.h>

#include "server/store/drivers/driver.h"

enum {
    QD_POSTGRES_SHORT_TIMEOUT_MS = 5000,
    QD_POSTGRES_LONG_TIMEOUT_MS = 35000, /* This exceeds statement_timeout, so a live server reports first. */
};

typedef struct qd_postgres_link {
    qd_sql_connection base;
    PGconn *handle;
    PGresult *result; /* The result of the last statement. */
    int row;
    bool was_full;             /* A statement has found the disk full. */
    int timeout_ms;            /* The connection counts as lost once the server has been silent for this long. */
    int64_t next_id, ids_left; /* The rest of the block of ids that this transaction has taken from the sequence. */
} qd_postgres_link;

qd_status qd_postgres_check_url(const char *url, qd_error *err);

/* The caller must free `link->handle` and `link->result`, even after a failure. */
qd_status qd_postgres_connect(qd_postgres_link *link, const char *url, qd_error *err);

/* After qd_postgres_connect has failed: whether the server said no, and was not just silent. */
bool qd_postgres_was_refused(const qd_postgres_link *link);

/* Runs a statement, preparing it on its first use. Arguments and results are in binary form. */
qd_status qd_postgres_run(qd_sql_connection *connection, const qd_statement *statement, qd_error *err);

/* Runs one or more statements without arguments, in one round trip. */
qd_status qd_postgres_script(qd_postgres_link *link, const char *script, qd_error *err);

/* Runs a script, and gives the first value of its last statement, or 0 if that statement has no row. */
qd_status qd_postgres_number(qd_postgres_link *link, const char *script, int64_t *out, qd_error *err);

void qd_postgres_clear(qd_postgres_link *link);

#endif
