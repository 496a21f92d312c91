/* The driver for PostgreSQL. It keeps its tables in the schema `quantd`. */
#ifndef QD_SERVER_STORE_DRIVERS_POSTGRES_H
#define QD_SERVER_STORE_DRIVERS_POSTGRES_H

#include "server/store/drivers/driver.h"

/* Creates or migrates the tables. */
qd_status qd_postgres_open(const char *url, qd_database **out, qd_error *err);

#endif
