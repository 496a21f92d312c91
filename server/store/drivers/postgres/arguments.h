/* Puts a statement's arguments into PostgreSQL's binary form. */
#ifndef QD_SERVER_STORE_DRIVERS_POSTGRES_ARGUMENTS_H
#define QD_SERVER_STORE_DRIVERS_POSTGRES_ARGUMENTS_H

#include <libpq-fe.h>

#include "server/store/drivers/driver.h"

/* The lists that libpq takes. They point into the struct, so do not move it. */
typedef struct qd_postgres_arguments {
    int count;
    Oid types[QD_SQL_MAX_ARGUMENTS];
    const char *values[QD_SQL_MAX_ARGUMENTS];
    int sizes[QD_SQL_MAX_ARGUMENTS];
    int formats[QD_SQL_MAX_ARGUMENTS];
    uint64_t integers[QD_SQL_MAX_ARGUMENTS];
    uint8_t *arrays; /* The encoded columns of the statement's rows, or NULL. The caller frees it. */
} qd_postgres_arguments;

enum { QD_POSTGRES_BINARY = 1 }; /* libpq's number for the binary form. */

qd_status qd_postgres_encode(const qd_statement *statement, qd_postgres_arguments *out, qd_error *err);

#endif
