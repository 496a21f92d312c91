/* The driver for SQLite, in a file or in memory. */
#ifndef QD_SERVER_STORE_DRIVERS_SQLITE_H
#define QD_SERVER_STORE_DRIVERS_SQLITE_H

#include "server/store/drivers/driver.h"

/* A file is created if it is missing. The tables are created or migrated when the writing connection is made. */
qd_status qd_sqlite_open_file(const char *path, qd_database **out, qd_error *err);
qd_status qd_sqlite_open_memory(qd_database **out, qd_error *err);

#endif
