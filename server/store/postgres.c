/* The driver for PostgreSQL. The tables stand in a schema of their own, `quantd`. */
#include <endian.h>
#include <inttypes.h>
#include <libpq-fe.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "server/store/clock.h"
#include "server/store/driver.h"
#include "server/store/schema.h"

#define NOW_US "CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS bigint)"

enum {
    /* From the catalog pg_type, where they never change. */
    TYPE_BYTEA = 17,
    TYPE_BIGINT = 20,
    TYPE_TEXT = 25,

    BINARY = 1,
    ID_BLOCK = 64, /* The step of the sequence `ids`. */
    CONNECTIONS = 8,
    VACUUM_BYTES = 1 << 20, /* Less is left to autovacuum. */
    VACUUM_GAP_MS = 2000,
};

typedef struct postgres_database {
    qd_database base;
    char *url;
    /* The sweeper's. */
    uint64_t unvacuumed_bytes;
    int64_t next_vacuum_ms;
} postgres_database;

typedef struct postgres_connection {
    qd_connection base;
    postgres_database *database;
    PGconn *handle;
    PGresult *result;
    int row;
    int64_t next_id, ids_left;
} postgres_connection;

/* Without these a call could wait for ever. A lost commit must not have been acknowledged, whatever the server's
 * default. Every statement has an index, and a plan made while a table was small must not outlive that. */
static const char session_settings[] =
    "SET search_path = quantd; SET client_min_messages = error;"
    "SET lock_timeout = '20s'; SET statement_timeout = '30s'; SET idle_in_transaction_session_timeout = '30s';"
    "SET enable_seqscan = off; SET jit = off;"
    "SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";

static postgres_connection *own(qd_connection *connection)
{
    return (postgres_connection *)connection;
}

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

static qd_status failure(postgres_connection *connection, qd_error *err)
{
    const char *code = PQresultErrorField(connection->result, PG_DIAG_SQLSTATE);
    const char *cause = PQresultErrorField(connection->result, PG_DIAG_MESSAGE_PRIMARY);
    if (!cause)
        cause = PQerrorMessage(connection->handle);
    const int length = (int)strcspn(cause, "\n");
    /* A server that has become a standby refuses writes, and the URL may by now lead to its successor. */
    if (!code || PQstatus(connection->handle) != CONNECTION_OK || starts_with(code, "08") || starts_with(code, "57P") ||
        starts_with(code, "25006")) {
        connection->base.is_lost = true;
        return qd_fail(err, QD_UNAVAILABLE, NULL, "the connection to PostgreSQL was lost (%.*s); try again shortly",
                       length, cause);
    }
    if (starts_with(code, "53100"))
        return qd_store_disk_full(err);
    if (starts_with(code, "22021"))
        return qd_fail(err, QD_INVALID, NULL, "a name is not valid UTF-8; percent-encode its UTF-8 bytes");
    if (starts_with(code, "55P03") || starts_with(code, "40"))
        return qd_fail(err, QD_BUSY, NULL, "another call holds what this one needs (%.*s); try again", length, cause);
    if (starts_with(code, "22") || starts_with(code, "23"))
        return qd_fail(err, QD_INTERNAL, NULL, "PostgreSQL refused a statement: %.*s", length, cause);
    return qd_fail(err, QD_UNAVAILABLE, NULL, "PostgreSQL could not do its part (%.*s); see its log", length, cause);
}

static void clear_result(postgres_connection *connection)
{
    PQclear(connection->result);
    connection->result = NULL;
    connection->base.has_row = false;
}

static qd_status take_result(postgres_connection *connection, PGresult *result, qd_error *err)
{
    clear_result(connection);
    connection->result = result;
    const ExecStatusType status = PQresultStatus(result);
    if (status != PGRES_COMMAND_OK && status != PGRES_TUPLES_OK)
        return failure(connection, err);
    connection->row = 0;
    connection->base.has_row = PQntuples(result) > 0;
    connection->base.changed_rows = strtoll(PQcmdTuples(result), NULL, 10);
    return QD_OK;
}

static qd_status run_script(postgres_connection *connection, const char *script, qd_error *err)
{
    return take_result(connection, PQexec(connection->handle, script), err);
}

/* The first cell of the script's last statement, or 0 if that gives none. */
static qd_status read_number(postgres_connection *connection, const char *script, int64_t *out, qd_error *err)
{
    QD_TRY(run_script(connection, script, err));
    *out = connection->base.has_row ? strtoll(PQgetvalue(connection->result, 0, 0), NULL, 10) : 0;
    return QD_OK;
}

typedef struct wire_arguments {
    Oid types[QD_SQL_MAX_ARGUMENTS];
    const char *values[QD_SQL_MAX_ARGUMENTS];
    int sizes[QD_SQL_MAX_ARGUMENTS];
    int formats[QD_SQL_MAX_ARGUMENTS];
    uint64_t integers[QD_SQL_MAX_ARGUMENTS];
} wire_arguments;

static qd_status encode(const qd_statement *statement, wire_arguments *out, qd_error *err)
{
    if (statement->argument_count > QD_SQL_MAX_ARGUMENTS)
        return qd_fail(err, QD_INTERNAL, NULL, "a statement has more arguments than QD_SQL_MAX_ARGUMENTS");
    for (size_t i = 0; i < statement->argument_count; i++) {
        const qd_sql_argument *argument = &statement->arguments[i];
        if (argument->bytes.size > 1000000000)
            return qd_fail(err, QD_TOO_LARGE, NULL, "a value is too large for the store; use fewer channels");
        const bool is_integer = argument->type == QD_SQL_INTEGER;
        out->integers[i] = htobe64((uint64_t)argument->integer);
        out->types[i] = is_integer ? TYPE_BIGINT : argument->type == QD_SQL_TEXT ? TYPE_TEXT : TYPE_BYTEA;
        out->values[i] = is_integer ? (const char *)&out->integers[i] : (const char *)argument->bytes.data;
        out->sizes[i] = is_integer ? (int)sizeof out->integers[i] : (int)argument->bytes.size;
        out->formats[i] = BINARY;
    }
    return QD_OK;
}

static qd_status run(qd_connection *base, const qd_statement *statement, qd_error *err)
{
    postgres_connection *connection = own(base);
    wire_arguments wire;
    QD_TRY(encode(statement, &wire, err));
    const int count = (int)statement->argument_count;
    size_t slot = 0;
    QD_TRY(qd_find_statement(base, statement->text, &slot, err));
    char name[24];
    snprintf(name, sizeof name, "q%zu", slot);
    if (!base->prepared[slot]) {
        QD_TRY(take_result(connection, PQprepare(connection->handle, name, statement->text, count, wire.types), err));
        base->prepared[slot] = statement->text;
    }
    clear_result(connection);
    return take_result(connection,
                       PQexecPrepared(connection->handle, name, count, wire.values, wire.sizes, wire.formats, BINARY),
                       err);
}

static qd_status next_row(qd_connection *base, qd_error *err)
{
    (void)err;
    postgres_connection *connection = own(base);
    base->has_row = ++connection->row < PQntuples(connection->result);
    return QD_OK;
}

static qd_bytes cell(const postgres_connection *connection, int column)
{
    return (qd_bytes){(const uint8_t *)PQgetvalue(connection->result, connection->row, column),
                      (size_t)PQgetlength(connection->result, connection->row, column)};
}

/* Big-endian. Those narrower than 64 bits are lengths, which have no sign to extend. */
static int64_t integer(qd_connection *base, int column)
{
    const qd_bytes digits = cell(own(base), column);
    uint64_t value = 0;
    for (size_t i = 0; i < digits.size; i++)
        value = value << 8 | digits.data[i];
    return (int64_t)value;
}

static qd_status bytes(qd_connection *base, int column, qd_bytes *out, qd_error *err)
{
    (void)err;
    *out = cell(own(base), column);
    return QD_OK;
}

static void roll_back(qd_connection *base)
{
    postgres_connection *connection = own(base);
    qd_error ignored;
    if (!base->is_lost && run_script(connection, "ROLLBACK", &ignored) != QD_OK)
        base->is_lost = true;
    clear_result(connection);
}

/* A writer needs READ COMMITTED: once it has a session's lock, it must see what the last holder wrote. */
static qd_status begin(qd_connection *base, qd_access access, int64_t *now_ms, qd_error *err)
{
    postgres_connection *connection = own(base);
    connection->ids_left = 0;
    const char *script = access == QD_ACCESS_READ ? "BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY; SELECT " NOW_US
                                                  : "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT " NOW_US;
    int64_t now_us = 0;
    const qd_status status = read_number(connection, script, &now_us, err);
    base->is_lost |= status != QD_OK;
    *now_ms = now_us / 1000;
    return status;
}

static qd_status commit(qd_connection *base, qd_error *err)
{
    postgres_connection *connection = own(base);
    const qd_status status = run_script(connection, "COMMIT", err);
    if (base->is_lost)
        return qd_fail(err, QD_OUTCOME_UNKNOWN, NULL,
                       "the connection to PostgreSQL was lost during the commit, so the call may or may not count; "
                       "repeat it with the same Idempotency-Key");
    /* After a failed statement, COMMIT succeeds by rolling back. */
    if (status == QD_OK && strcmp(PQcmdStatus(connection->result), "COMMIT") != 0)
        return qd_fail(err, QD_UNAVAILABLE, NULL, "PostgreSQL rolled the call back; try again");
    return status;
}

static qd_status new_id(qd_connection *base, int64_t *id, qd_error *err)
{
    postgres_connection *connection = own(base);
    if (connection->ids_left == 0) {
        QD_TRY(run(base, &(qd_statement){.text = "SELECT nextval('ids')"}, err));
        connection->next_id = integer(base, 0);
        connection->ids_left = ID_BLOCK;
    }
    connection->ids_left--;
    *id = connection->next_id++;
    return QD_OK;
}

/* Until a vacuum, the space of deleted chunks is of no use to new ones, and autovacuum may be minutes away. */
static qd_status reclaim(qd_connection *base, uint64_t swept_bytes, bool *has_more, qd_error *err)
{
    postgres_database *database = own(base)->database;
    *has_more = false;
    database->unvacuumed_bytes += swept_bytes;
    const int64_t start_ms = qd_steady_ms();
    if (database->unvacuumed_bytes < VACUUM_BYTES || start_ms < database->next_vacuum_ms)
        return QD_OK;
    database->unvacuumed_bytes = 0;
    const qd_status status = run_script(own(base), "VACUUM (SKIP_LOCKED) chunks", err);
    database->next_vacuum_ms = start_ms + (qd_steady_ms() - start_ms) * 10 + VACUUM_GAP_MS;
    return status;
}

static void disconnect(qd_connection *base)
{
    postgres_connection *connection = own(base);
    PQclear(connection->result);
    PQfinish(connection->handle);
    free(connection);
}

/* What the URL says overrides the defaults before it. */
static qd_status dial(postgres_connection *connection, qd_error *err)
{
    const char *const keys[] = {
        "connect_timeout",           "tcp_user_timeout", "keepalives_idle", "keepalives_interval",
        "fallback_application_name", "dbname",           "client_encoding", NULL};
    const char *const values[] = {"5", "15000", "5", "5", "quantd", connection->database->url, "UTF8", NULL};
    connection->handle = PQconnectdbParams(keys, values, 1);
    if (PQstatus(connection->handle) == CONNECTION_OK)
        return run_script(connection, session_settings, err);
    const char *cause = PQerrorMessage(connection->handle);
    return qd_fail(err, QD_UNAVAILABLE, NULL, "PostgreSQL cannot be reached (%.*s); try again once it is up",
                   (int)strcspn(cause, "\n"), cause);
}

static qd_status new_connection(postgres_database *database, postgres_connection **out, qd_error *err)
{
    *out = calloc(1, sizeof **out);
    if (!*out)
        return qd_store_out_of_memory(err);
    (*out)->database = database;
    const qd_status status = dial(*out, err);
    if (status != QD_OK)
        disconnect(&(*out)->base);
    return status;
}

static qd_status read_version(postgres_connection *connection, int64_t *version, qd_error *err)
{
    QD_TRY(read_number(connection, "SELECT version FROM quantd_schema", version, err));
    if (*version < 0 || *version > QD_SCHEMA_VERSION)
        return qd_fail(err, QD_UNAVAILABLE, NULL,
                       "the database was written by a newer quantd (schema version %" PRId64
                       ", and this one knows %d); upgrade quantd, or name another database",
                       *version, QD_SCHEMA_VERSION);
    return QD_OK;
}

static qd_status connect_to(qd_database *base, bool writes, qd_connection **out, qd_error *err)
{
    (void)writes;
    postgres_connection *connection = NULL;
    QD_TRY(new_connection((postgres_database *)base, &connection, err));
    int64_t version = 0;
    const qd_status status = read_version(connection, &version, err);
    if (status == QD_OK)
        *out = &connection->base;
    else
        disconnect(&connection->base);
    return status;
}

/* Takes the schema over if it is missing or empty. */
static qd_status claim_schema(postgres_connection *connection, qd_error *err)
{
    int64_t is_ours = 0, tables = 0, exists = 0;
    QD_TRY(read_number(connection, "SELECT 1 WHERE to_regclass('quantd.quantd_schema') IS NOT NULL", &is_ours, err));
    if (is_ours)
        return QD_OK;
    QD_TRY(read_number(connection, "SELECT count(*) FROM pg_class WHERE relnamespace = to_regnamespace('quantd')",
                       &tables, err));
    if (tables > 0)
        return qd_fail(err, QD_CONFLICT, NULL,
                       "the database's schema 'quantd' is not a quantd store, and was left as it is; name another "
                       "database");
    QD_TRY(read_number(connection, "SELECT 1 FROM pg_namespace WHERE nspname = 'quantd'", &exists, err));
    if (!exists)
        QD_TRY(run_script(connection, "CREATE SCHEMA quantd", err));
    return run_script(
        connection, "CREATE TABLE quantd_schema (version bigint NOT NULL); INSERT INTO quantd_schema VALUES (0)", err);
}

static qd_status migrate(postgres_connection *connection, qd_error *err)
{
    const char *encoding = PQparameterStatus(connection->handle, "server_encoding");
    if (encoding && strcmp(encoding, "UTF8") != 0 && strcmp(encoding, "SQL_ASCII") != 0)
        return qd_fail(err, QD_CONFLICT, NULL,
                       "the database's encoding, %s, cannot hold every name; create it with ENCODING 'UTF8'", encoding);
    /* Taken before the transaction, so that its view of the catalog is no older than the lock. Ends with the
     * connection. */
    QD_TRY(run_script(connection, "SET lock_timeout = 0; SET statement_timeout = 0", err));
    QD_TRY(run_script(connection, "SELECT pg_advisory_lock(1903064164, 1)", err));
    QD_TRY(run_script(connection, "BEGIN ISOLATION LEVEL READ COMMITTED", err));
    QD_TRY(claim_schema(connection, err));
    int64_t version = 0;
    QD_TRY(read_version(connection, &version, err));
    for (; version < QD_SCHEMA_VERSION; version++) {
        QD_TRY(run_script(connection, qd_migrations[version].postgres, err));
        QD_TRY(run_script(connection, "UPDATE quantd_schema SET version = version + 1", err));
    }
    /* Catching up with the clock keeps ids fresh after a backup is restored. The margin is more than running replicas
     * can use up during the statement. */
    return run_script(
        connection, "SELECT setval('ids', " NOW_US ") FROM ids WHERE last_value < " NOW_US " - 10000000; COMMIT", err);
}

static void close_database(qd_database *base)
{
    free(((postgres_database *)base)->url);
    free(base);
}

static const qd_driver driver = {
    .close = close_database,
    .connect = connect_to,
    .disconnect = disconnect,
    .begin = begin,
    .commit = commit,
    .roll_back = roll_back,
    .run = run,
    .next_row = next_row,
    .integer = integer,
    .bytes = bytes,
    .new_id = new_id,
    .reclaim = reclaim,
};

/* libpq's own complaints quote the URL, or take part of a password that holds @ or / for a host or a port. */
static qd_status check_url(const char *url, qd_error *err)
{
    const char *authority = strstr(url, "://") + 3;
    const char *last_at = memrchr(authority, '@', strcspn(authority, "?"));
    const bool is_ambiguous = last_at && authority + strcspn(authority, "@/") != last_at;
    PQconninfoOption *options = PQconninfoParse(url, NULL);
    const bool is_readable = options != NULL;
    PQconninfoFree(options);
    if (is_readable && !is_ambiguous)
        return QD_OK;
    return qd_fail(err, QD_INVALID, NULL,
                   "the store's URL cannot be read; write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with any "
                   "of @ / ? %% in the password percent-encoded");
}

static qd_status set_up(postgres_database *database, qd_error *err)
{
    if (!database->url)
        return qd_store_out_of_memory(err);
    postgres_connection *connection = NULL;
    QD_TRY(new_connection(database, &connection, err));
    const qd_status status = migrate(connection, err);
    disconnect(&connection->base);
    return status;
}

qd_status qd_postgres_open(const char *url, qd_database **out, qd_error *err)
{
    QD_TRY(check_url(url, err));
    postgres_database *database = malloc(sizeof *database);
    if (!database)
        return qd_store_out_of_memory(err);
    *database = (postgres_database){.base = {&driver, "postgresql", true, CONNECTIONS}, .url = strdup(url)};
    const qd_status status = set_up(database, err);
    if (status == QD_OK)
        *out = &database->base;
    else
        close_database(&database->base);
    return status;
}
