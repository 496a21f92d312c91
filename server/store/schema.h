/* The tables, as the steps that build them. docs/storage.md describes them, and how to add a step. */
#ifndef QD_SERVER_STORE_SCHEMA_H
#define QD_SERVER_STORE_SCHEMA_H

typedef struct qd_migration {
    const char *sqlite;
    const char *postgres;
} qd_migration;

enum { QD_SCHEMA_VERSION = 1 };

/* Entry N takes a store from version N to N + 1. One that has been released never changes. */
extern const qd_migration qd_migrations[QD_SCHEMA_VERSION];

/* Run by SQLite's writer on connecting. */
extern const char qd_sqlite_temporary_tables[];

enum { QD_TOTALS_SHARDS = 16 }; /* The most rows that `totals` has. */

#endif
