/* What the store needs of a database: connections that run transactions and prepared statements. */
#ifndef QD_SERVER_STORE_DRIVER_H
#define QD_SERVER_STORE_DRIVER_H

#include "core/common.h"

typedef enum qd_access {
    QD_ACCESS_READ,
    QD_ACCESS_WRITE,
    QD_ACCESS_REMOVE, /* A write that must succeed on a full disk. */
    QD_ACCESS_DIRECT, /* A connection that may write, outside any transaction. */
} qd_access;

typedef struct qd_sql_argument {
    enum { QD_SQL_INTEGER, QD_SQL_TEXT, QD_SQL_BYTES } type;
    int64_t integer;
    qd_bytes bytes;
} qd_sql_argument;

enum { QD_SQL_MAX_ARGUMENTS = 12, QD_SQL_MAX_STATEMENTS = 96 };

/* `text` is a literal, whose address names the prepared statement. It is in the SQL that both databases share, with
 * arguments $1, $2, ..., and may end in " FOR UPDATE". */
typedef struct qd_statement {
    const char *text;
    const qd_sql_argument *arguments;
    size_t argument_count;
} qd_statement;

typedef struct qd_driver qd_driver;

/* Each driver's own structs begin with these two. */
typedef struct qd_database {
    const qd_driver *driver;
    const char *kind;
    bool is_shared;             /* Other processes use it too. If not, one connection does all the writing. */
    size_t default_connections; /* Beside the one writer, if there is one. With 0, the writer also reads. */
} qd_database;

/* Used by one thread at a time. It has one open statement, which the next one closes. */
typedef struct qd_sql_connection {
    bool has_row;
    int64_t changed_rows; /* By an INSERT, UPDATE or DELETE that returns nothing. */
    bool is_lost;         /* Fit only to be disconnected. */
    struct qd_sql_connection *next_idle;
    const char *prepared[QD_SQL_MAX_STATEMENTS];
} qd_sql_connection;

struct qd_driver {
    void (*close)(qd_database *database);

    qd_status (*connect)(qd_database *database, bool writes, qd_sql_connection **out, qd_error *err);
    void (*disconnect)(qd_sql_connection *connection);

    /* `now_ms` comes from a clock that all users of the database share. */
    qd_status (*begin)(qd_sql_connection *connection, qd_access access, int64_t *now_ms, qd_error *err);
    qd_status (*commit)(qd_sql_connection *connection, qd_error *err); /* Ends the transaction, also by failing. */
    void (*roll_back)(qd_sql_connection *connection);

    /* `run` stops at the first row. A cell lasts until the next call of either. */
    qd_status (*run)(qd_sql_connection *connection, const qd_statement *statement, qd_error *err);
    qd_status (*next_row)(qd_sql_connection *connection, qd_error *err);
    int64_t (*integer)(qd_sql_connection *connection, int column);
    qd_status (*bytes)(qd_sql_connection *connection, int column, qd_bytes *out, qd_error *err);

    /* A positive number that was never given before. */
    qd_status (*new_id)(qd_sql_connection *connection, int64_t *id, qd_error *err);

    /* Outside a transaction, gives some of the space of deleted rows back to the file system. */
    qd_status (*reclaim)(qd_sql_connection *connection, uint64_t swept_bytes, bool *has_more, qd_error *err);
};

/* Each opens or creates the database, and migrates it. */
qd_status qd_sqlite_open_file(const char *path, qd_database **out, qd_error *err);
qd_status qd_sqlite_open_memory(qd_database **out, qd_error *err);
qd_status qd_postgres_open(const char *url, qd_database **out, qd_error *err);

/* Finds the place of `text` in `connection->prepared`, or else the first empty one, for the driver to fill. */
qd_status qd_find_statement(const qd_sql_connection *connection, const char *text, size_t *slot, qd_error *err);

static inline qd_status qd_store_out_of_memory(qd_error *err)
{
    return qd_fail(err, QD_NO_MEMORY, NULL, "the store has run out of memory; try again, or send less at a time");
}

static inline qd_status qd_store_disk_full(qd_error *err)
{
    return qd_fail(err, QD_FULL, NULL, "the store's disk is full; delete sessions or weights, or give it more space");
}

#endif
