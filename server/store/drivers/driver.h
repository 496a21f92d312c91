/* What the store needs of a database: its tables, and connections that run transactions and prepared statements. */
#ifndef QD_SERVER_STORE_DRIVERS_DRIVER_H
#define QD_SERVER_STORE_DRIVERS_DRIVER_H

#include <stdlib.h>
#include <string.h>

#include "core/common.h"

typedef enum qd_access {
    QD_ACCESS_READ,
    QD_ACCESS_WRITE,
    /* A write, such as a deletion, that may use the space reserved for a full disk, and ignores --max-stored. */
    QD_ACCESS_REMOVE,
    QD_ACCESS_DIRECT, /* No transaction is begun, because VACUUM and checkpoints cannot run inside one. */
} qd_access;

typedef struct qd_sql_argument {
    enum { QD_SQL_INTEGER, QD_SQL_TEXT, QD_SQL_BYTES } type;
    int64_t integer;
    qd_bytes bytes;
} qd_sql_argument;

static inline qd_sql_argument qd_sql_int(int64_t value)
{
    return (qd_sql_argument){.type = QD_SQL_INTEGER, .integer = value};
}

static inline qd_sql_argument qd_sql_text(const char *text)
{
    return (qd_sql_argument){.type = QD_SQL_TEXT, .bytes = {(const uint8_t *)text, strlen(text)}};
}

static inline qd_sql_argument qd_sql_bytes(qd_bytes bytes)
{
    return (qd_sql_argument){.type = QD_SQL_BYTES,
                             .bytes = {bytes.size ? bytes.data : (const uint8_t *)"", bytes.size}};
}

enum { QD_SQL_MAX_ARGUMENTS = 12, QD_SQL_MAX_STATEMENTS = 128 };

/* `text` must be a string literal, because its address is the key of the prepared statement. Its arguments are written
 * $1, $2 and so on. A statement that runs on both databases must be SQL that both accept, with one exception: it may
 * end in " FOR UPDATE", which the SQLite driver drops. */
typedef struct qd_statement {
    const char *text;
    const qd_sql_argument *arguments;
    size_t argument_count;
    /* Only for PostgreSQL: a table of values, row after row. Each column is one more argument, which is an array. */
    const qd_sql_argument *rows;
    size_t row_count, row_width;
} qd_statement;

#define QD_SQL_ARGUMENTS(...)                                                                                          \
    .arguments = (qd_sql_argument[]){__VA_ARGS__}, .argument_count = QD_COUNT(((qd_sql_argument[]){__VA_ARGS__}))

typedef struct qd_driver qd_driver;

/* A driver's own structs start with a qd_database or a qd_sql_connection, so that the driver can cast the pointer. */
typedef struct qd_database {
    const qd_driver *driver;
    const char *kind;
    /* True for PostgreSQL, where other processes may write too. If false, one connection does all the writing. */
    bool is_shared;
    size_t default_connections; /* The size of the pool. If it is 0, the writing connection also reads. */
} qd_database;

/* One thread at a time may use a connection. Running a statement discards the unread rows of the previous one. */
typedef struct qd_sql_connection {
    const qd_driver *driver;
    qd_database *database;
    /* Set these two before calling `begin`. */
    qd_access access;  /* What the open transaction may do. */
    bool uses_reserve; /* It is a removal that has already found the disk full once. */
    bool has_row;
    int64_t changed_rows; /* How many rows the last INSERT, UPDATE or DELETE changed, unless it had RETURNING. */
    bool is_lost;         /* The connection is broken, and must be disconnected. */
    struct qd_sql_connection *next_idle;
    const char *prepared[QD_SQL_MAX_STATEMENTS];
} qd_sql_connection;

struct qd_driver {
    void (*close)(void *database);

    /* Use these through qd_connect and qd_disconnect, which allocate and free the connection's struct. `connect`
     * gives QD_BUSY if the server refuses at once, as it does at its limit of connections. */
    size_t connection_size;
    qd_status (*connect)(qd_sql_connection *connection, bool writes, qd_error *err);
    void (*disconnect)(qd_sql_connection *connection);

    /* `now_ms` gets the time by the database's clock, so that all replicas agree on what has expired. */
    qd_status (*begin)(qd_sql_connection *connection, int64_t *now_ms, qd_error *err);
    /* The transaction is over afterwards, even if the commit fails. */
    qd_status (*commit)(qd_sql_connection *connection, qd_error *err);
    void (*roll_back)(qd_sql_connection *connection);

    /* `run` goes to the statement's first row. What `bytes` gives is valid until the next `run` or `next_row`. */
    qd_status (*run)(qd_sql_connection *connection, const qd_statement *statement, qd_error *err);
    qd_status (*next_row)(qd_sql_connection *connection, qd_error *err);
    int64_t (*integer)(qd_sql_connection *connection, int column);
    qd_status (*bytes)(qd_sql_connection *connection, int column, qd_bytes *out, qd_error *err);

    /* Gives `count` positive numbers that this database has never given before. */
    qd_status (*new_ids)(qd_sql_connection *connection, int64_t *ids, size_t count, qd_error *err);

    /* Gives the bytes that the store takes on the disk, with the database's own overhead. */
    qd_status (*measure)(qd_sql_connection *connection, uint64_t *bytes, qd_error *err);

    /* Recovers the space of deleted rows: SQLite shrinks its file a little, and PostgreSQL vacuums if that is due.
     * `swept_bytes` were deleted since the last call, and `*has_more` asks for another. Call it outside any
     * transaction. */
    qd_status (*reclaim)(qd_sql_connection *connection, uint64_t swept_bytes, bool *has_more, qd_error *err);
};

/* The two drivers. If `*out` is set, close it even after a failure. PostgreSQL's tables are created or migrated here,
 * and SQLite's when the writing connection is made. A NULL `path` gives a database in memory. */
qd_status qd_postgres_open(const char *url, qd_database **out, qd_error *err);
qd_status qd_sqlite_open(const char *path, qd_database **out, qd_error *err);

/* These two open a store that exists, for reading connections only. They neither lock it nor migrate it. */
qd_status qd_postgres_inspect(const char *url, qd_database **out, qd_error *err);
qd_status qd_sqlite_inspect(const char *path, qd_database **out, qd_error *err);

/* schema.c has the migrations that build the tables. docs/storage.md describes the tables, and how to add more. */
typedef struct qd_migration {
    const char *sqlite;
    const char *postgres;
    /* Runs after those statements, in the same transaction, to do what SQL cannot. May be NULL. */
    qd_status (*finish)(qd_sql_connection *connection, qd_error *err);
} qd_migration;

enum { QD_SCHEMA_VERSION = 2 };

/* Entry N takes a store from version N to N + 1. Never edit an entry that has been released. */
extern const qd_migration qd_migrations[QD_SCHEMA_VERSION];

qd_status qd_add_first_checksums(qd_sql_connection *connection, qd_error *err);

/* SQLite's writing connection runs this script when it opens. */
extern const char qd_sqlite_temporary_tables[];

/* Runs a statement with arguments on a bare connection. `text` must be a string literal. */
#define QD_RUN(connection, err, text, ...)                                                                             \
    (connection)->driver->run((connection), &(qd_statement){"" text, QD_SQL_ARGUMENTS(__VA_ARGS__)}, (err))

/* Runs a statement that has no arguments. */
static inline qd_status qd_run_plain(qd_sql_connection *connection, const char *text, qd_error *err)
{
    return connection->driver->run(connection, &(qd_statement){.text = text}, err);
}

/* Finds the slot of `text` in `connection->prepared`. If the text is new, finds an empty slot for the driver to
 * fill. */
static inline qd_status qd_find_statement(const qd_sql_connection *connection, const char *text, size_t *slot,
                                          qd_error *err)
{
    for (*slot = 0; *slot < QD_SQL_MAX_STATEMENTS; ++*slot)
        if (!connection->prepared[*slot] || connection->prepared[*slot] == text)
            return QD_OK;
    return qd_fail(err, QD_INTERNAL, NULL, "the store has more statements than QD_SQL_MAX_STATEMENTS");
}

static inline qd_status qd_store_out_of_memory(qd_error *err)
{
    return qd_fail(err, QD_NO_MEMORY, NULL, "the store has run out of memory; try again, or send less at a time");
}

static inline qd_status qd_store_disk_full(qd_error *err)
{
    return qd_fail(err, QD_FULL, NULL, "the store's disk is full; delete sessions or weights, or give it more space");
}

/* A migration is one transaction, and the way out of a full disk is not the usual one: no daemon runs to delete with.
 */
static inline qd_status qd_migration_failed(qd_error *err)
{
    if (err->status != QD_FULL)
        return qd_failure(err);
    return qd_fail(err, QD_FULL, NULL,
                   "the disk is too full to migrate the store, which is unchanged; give it more space, or delete "
                   "sessions with the earlier quantd");
}

/* Closes and frees `*connection` unless it is NULL, and sets it to NULL. */
static inline void qd_disconnect(qd_sql_connection **connection)
{
    if (*connection)
        (*connection)->driver->disconnect(*connection);
    free(*connection);
    *connection = NULL;
}

static inline qd_status qd_connect(qd_database *database, bool writes, qd_sql_connection **out, qd_error *err)
{
    *out = calloc(1, database->driver->connection_size);
    if (!*out)
        return qd_store_out_of_memory(err);
    **out = (qd_sql_connection){.driver = database->driver, .database = database};
    const qd_status status = database->driver->connect(*out, writes, err);
    if (status != QD_OK)
        qd_disconnect(out);
    return status;
}

#endif
