/* One connection to PostgreSQL, on which no call waits without limit. */
#ifndef QD_SERVER_STORE_POSTGRES_POSTGRES_LINK_H
#define QD_SERVER_STORE_POSTGRES_POSTGRES_LINK_H

#include <libpq-fe.h>

#include "server/store/driver.h"

enum {
    QD_POSTGRES_PROMPT_MS = 5000,
    QD_POSTGRES_PATIENT_MS = 35000, /* Longer than the server lets a statement run. */
};

typedef struct qd_postgres_link {
    qd_sql_connection base;
    PGconn *handle;
    PGresult *result; /* Of the last statement. */
    int row;
    bool was_full;   /* A statement has found the disk full. */
    int patience_ms; /* The server counts as lost once it has been silent for this long. */
} qd_postgres_link;

qd_status qd_postgres_check_url(const char *url, qd_error *err);

/* Even if it fails, `link->handle` and `link->result` are the caller's to free. */
qd_status qd_postgres_dial(qd_postgres_link *link, const char *url, qd_error *err);

/* Prepared, with binary arguments and results. */
qd_status qd_postgres_run(qd_postgres_link *link, const qd_statement *statement, qd_error *err);

/* Several statements in one round trip. */
qd_status qd_postgres_script(qd_postgres_link *link, const char *script, qd_error *err);

/* The same, giving the first cell of the last statement, or 0 if that has no row. */
qd_status qd_postgres_number(qd_postgres_link *link, const char *script, int64_t *out, qd_error *err);

void qd_postgres_clear(qd_postgres_link *link);

#endif
