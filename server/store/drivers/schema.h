/* The migrations that build the tables. docs/storage.md describes the tables, and how to add a migration. */
#ifndef QD_SERVER_STORE_DRIVERS_SCHEMA_H
#define QD_SERVER_STORE_DRIVERS_SCHEMA_H

typedef struct qd_migration {
    const char *sqlite;
    const char *postgres;
} qd_migration;

enum { QD_SCHEMA_VERSION = 1 };

/* Entry N takes a store from version N to N + 1. Never edit an entry that has been released. */
extern const qd_migration qd_migrations[QD_SCHEMA_VERSION];

/* SQLite's writing connection runs this script when it opens. */
extern const char qd_sqlite_temporary_tables[];

#endif
