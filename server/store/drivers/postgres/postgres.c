/* The driver for PostgreSQL. It keeps its tables in the schema `quantd`. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "api/clock.h"
#include "server/store/drivers/postgres/link.h"

#define NOW_US "CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS bigint)"
#define TABLES "chunks, records, receipts, blobs, holds, sessions, totals, migrated_checksums"

/* On a full disk, a vacuum fails for lack of a few pages, and sometimes a deletion does too. The table `reserve` takes
 * up about 1 MiB, and emptying it gives them that room. */
#define FILL_RESERVE "INSERT INTO reserve SELECT generate_series(1, 3000) WHERE NOT EXISTS (TABLE reserve)"
#define SPEND_RESERVE "TRUNCATE reserve"
/* The key of the advisory lock that a deletion shares while it needs the reserve's room, so that no replica fills the
 * reserve again before that deletion has ended. */
#define RESERVE_LOCK "(1903064164, 3)"

enum {
    ID_BLOCK = 64, /* The sequence `ids` rises in steps of this size, so one nextval gives this many ids. */
    CONNECTIONS = 8,
    MIGRATION_MS = 3600000,
    VACUUM_BYTES = 1 << 20, /* A vacuum is wanted once this much has been swept, or the disk has been full. */
    VACUUM_GAP_MS = 2000,
    /* For this long after a vacuum for a full disk, sweeping VACUUM_BYTES starts the next one without the usual gap. */
    SHORT_OF_SPACE_MS = 60000,
};

typedef struct postgres_database {
    qd_database base;
    _Atomic bool was_full; /* A statement has found the disk full since the last vacuum. */
    /* Only the sweeper's thread uses these. */
    uint64_t unvacuumed_bytes;
    int64_t next_vacuum_ms, short_of_space_until_ms;
    char url[];
} postgres_database;

static qd_postgres_link *own(qd_sql_connection *connection)
{
    return (qd_postgres_link *)connection;
}

static qd_status next_row(qd_sql_connection *base, qd_error *err)
{
    (void)err;
    base->has_row = ++own(base)->row < PQntuples(own(base)->result);
    return QD_OK;
}

static qd_bytes cell(const qd_postgres_link *link, int column)
{
    return (qd_bytes){(const uint8_t *)PQgetvalue(link->result, link->row, column),
                      (size_t)PQgetlength(link->result, link->row, column)};
}

/* PostgreSQL sends integers big-endian. The only columns narrower than 64 bits are lengths, which are never negative,
 * so no sign needs extending. */
static int64_t integer(qd_sql_connection *base, int column)
{
    const qd_bytes digits = cell(own(base), column);
    uint64_t value = 0;
    for (size_t i = 0; i < digits.size; i++)
        value = value << 8 | digits.data[i];
    return (int64_t)value;
}

static qd_status bytes(qd_sql_connection *base, int column, qd_bytes *out, qd_error *err)
{
    (void)err;
    *out = cell(own(base), column);
    return QD_OK;
}

static void roll_back(qd_sql_connection *base)
{
    qd_postgres_link *link = own(base);
    qd_error ignored;
    if (!base->is_lost && qd_postgres_script(link, "ROLLBACK", &ignored) != QD_OK)
        base->is_lost = true;
    if (link->was_full && !base->is_lost) {
        ((postgres_database *)base->database)->was_full = true;
        if (base->access == QD_ACCESS_REMOVE)
            qd_postgres_script(link, SPEND_RESERVE, &ignored);
    }
    qd_postgres_clear(link);
}

/* A table gives up its space only when its emptying is committed, so that takes a transaction of its own. The
 * connection holds the lock from before that one, until the deletion's transaction has taken the lock too. */
static qd_status begin_with_reserve(qd_postgres_link *link, int64_t *now_us, qd_error *err)
{
    ((postgres_database *)link->base.database)->was_full = true;
    QD_TRY(qd_postgres_script(link, "SELECT pg_advisory_lock_shared" RESERVE_LOCK, err));
    qd_error ignored; /* Without the reserve's room the deletion may still fit. */
    qd_postgres_script(link, SPEND_RESERVE, &ignored);
    return qd_postgres_number(link,
                              "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock_shared" RESERVE_LOCK
                              "; SELECT pg_advisory_unlock_shared" RESERVE_LOCK "; SELECT " NOW_US,
                              now_us, err);
}

/* A write uses READ COMMITTED, because after waiting for a session's lock it must see what the previous writer
 * committed. */
static qd_status begin(qd_sql_connection *base, int64_t *now_ms, qd_error *err)
{
    qd_postgres_link *link = own(base);
    link->was_full = false;
    link->ids_left = 0;
    const char *script = base->access == QD_ACCESS_READ
                             ? "BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY; SELECT " NOW_US
                             : "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT " NOW_US;
    int64_t now_us = 0;
    /* BEGIN never waits for a lock, so a slow answer means that the server is down, and a short timeout is safe. */
    link->timeout_ms = base->uses_reserve ? QD_POSTGRES_LONG_TIMEOUT_MS : QD_POSTGRES_SHORT_TIMEOUT_MS;
    const qd_status status =
        base->uses_reserve ? begin_with_reserve(link, &now_us, err) : qd_postgres_number(link, script, &now_us, err);
    link->timeout_ms = QD_POSTGRES_LONG_TIMEOUT_MS;
    base->is_lost |= status != QD_OK;
    *now_ms = now_us / 1000;
    return status;
}

static qd_status commit(qd_sql_connection *base, qd_error *err)
{
    qd_postgres_link *link = own(base);
    const qd_status status = qd_postgres_script(link, "COMMIT", err);
    if (base->is_lost)
        return qd_fail(err, QD_OUTCOME_UNKNOWN, NULL,
                       "the connection to PostgreSQL was lost during the commit, so the call may or may not count; "
                       "repeat it with the same Idempotency-Key");
    /* If a statement has failed, PostgreSQL answers COMMIT with success, but with the tag ROLLBACK. */
    if (status == QD_OK && strcmp(PQcmdStatus(link->result), "COMMIT") != 0)
        return qd_fail(err, QD_UNAVAILABLE, NULL, "PostgreSQL rolled the call back; try again");
    return status;
}

/* One statement takes all the blocks that are lacking. What is left of the last one serves this transaction's later
 * calls. */
static qd_status new_ids(qd_sql_connection *base, int64_t *ids, size_t count, qd_error *err)
{
    qd_postgres_link *link = own(base);
    const int64_t lacking = (int64_t)count - link->ids_left;
    if (lacking > 0)
        QD_TRY(QD_RUN(base, err, "SELECT nextval('ids') FROM generate_series(1, $1)",
                      qd_sql_int((lacking + ID_BLOCK - 1) / ID_BLOCK)));
    for (size_t i = 0; i < count; i++) {
        if (link->ids_left == 0) {
            link->next_id = integer(base, 0);
            link->ids_left = ID_BLOCK;
            QD_TRY(next_row(base, err));
        }
        link->ids_left--;
        ids[i] = link->next_id++;
    }
    return QD_OK;
}

/* The reserve is left out, because measuring it would wait for a deletion that is emptying it. */
static qd_status measure(qd_sql_connection *base, uint64_t *size, qd_error *err)
{
    QD_TRY(qd_run_plain(base,
                        "SELECT CAST(sum(pg_total_relation_size(name)) AS bigint) "
                        "FROM unnest(CAST(string_to_array('" TABLES "', ', ') AS regclass[])) AS name",
                        err));
    *size = (uint64_t)integer(base, 0);
    return QD_OK;
}

/* If a deletion needs the reserve's room, this leaves it empty, and asks for another vacuum, which will try again. */
static void refill_reserve(qd_postgres_link *link)
{
    qd_error ignored;
    int64_t is_free = 0;
    if (qd_postgres_number(link, "BEGIN; SELECT CAST(pg_try_advisory_xact_lock" RESERVE_LOCK " AS integer)", &is_free,
                           &ignored) == QD_OK &&
        is_free)
        qd_postgres_script(link, FILL_RESERVE, &ignored);
    else
        ((postgres_database *)link->base.database)->was_full = true;
    link->base.is_lost |= qd_postgres_script(link, "COMMIT", &ignored) != QD_OK;
}

static qd_status vacuum(qd_postgres_link *link, bool was_full, qd_error *err)
{
    const char *script = was_full ? "VACUUM (SKIP_LOCKED) " TABLES : "VACUUM (SKIP_LOCKED) chunks";
    qd_status status = qd_postgres_script(link, script, err);
    if (status == QD_FULL && qd_postgres_script(link, SPEND_RESERVE, err) == QD_OK)
        status = qd_postgres_script(link, script, err);
    if (status == QD_OK)
        refill_reserve(link);
    return status;
}

/* PostgreSQL reuses the space of deleted rows only after a vacuum, and autovacuum may be minutes away. */
static qd_status reclaim(qd_sql_connection *base, uint64_t swept_bytes, bool *has_more, qd_error *err)
{
    postgres_database *database = (postgres_database *)base->database;
    *has_more = false;
    database->unvacuumed_bytes += swept_bytes;
    const bool was_full = database->was_full;
    const bool has_swept = database->unvacuumed_bytes >= VACUUM_BYTES;
    const int64_t start_ms = qd_steady_ms();
    /* Vacuums are normally spaced out, but after a full disk a client is probably waiting for the swept space. */
    const bool is_due =
        start_ms >= database->next_vacuum_ms || (has_swept && start_ms < database->short_of_space_until_ms);
    if (!is_due || !(has_swept || was_full))
        return QD_OK;
    if (was_full)
        database->short_of_space_until_ms = start_ms + SHORT_OF_SPACE_MS;
    database->was_full = false;
    const qd_status status = vacuum(own(base), was_full, err);
    if (status == QD_OK)
        database->unvacuumed_bytes = 0;
    database->next_vacuum_ms = start_ms + (qd_steady_ms() - start_ms) * 10 + VACUUM_GAP_MS;
    return status;
}

static void disconnect(qd_sql_connection *base)
{
    PQclear(own(base)->result);
    PQfinish(own(base)->handle);
}

static qd_status read_version(qd_postgres_link *link, int64_t *version, qd_error *err)
{
    QD_TRY(qd_postgres_number(link, "SELECT version FROM quantd_schema", version, err));
    if (*version < 0 || *version > QD_SCHEMA_VERSION)
        return qd_fail(err, QD_UNAVAILABLE, NULL,
                       "the database was written by a newer quantd (schema version %" PRId64
                       ", and this one knows %d); upgrade quantd, or name another database",
                       *version, QD_SCHEMA_VERSION);
    return QD_OK;
}

static qd_status connect_to(qd_sql_connection *base, bool writes, qd_error *err)
{
    (void)writes;
    if (qd_postgres_connect(own(base), ((postgres_database *)base->database)->url, err) != QD_OK) {
        if (qd_postgres_was_refused(own(base)))
            err->status = QD_BUSY;
        return qd_failure(err);
    }
    int64_t version = 0;
    return read_version(own(base), &version, err);
}

/* Prepares the schema `quantd` for migration if it is missing or empty, and refuses it if another program uses it. */
static qd_status claim_schema(qd_postgres_link *link, qd_error *err)
{
    int64_t is_ours = 0, tables = 0, exists = 0;
    QD_TRY(qd_postgres_number(link, "SELECT 1 WHERE to_regclass('quantd.quantd_schema') IS NOT NULL", &is_ours, err));
    if (is_ours)
        return QD_OK;
    QD_TRY(qd_postgres_number(link, "SELECT count(*) FROM pg_class WHERE relnamespace = to_regnamespace('quantd')",
                              &tables, err));
    if (tables > 0)
        return qd_fail(err, QD_CONFLICT, NULL,
                       "the database's schema 'quantd' is not a quantd store, and was left as it is; name another "
                       "database");
    QD_TRY(qd_postgres_number(link, "SELECT 1 FROM pg_namespace WHERE nspname = 'quantd'", &exists, err));
    if (!exists)
        QD_TRY(qd_postgres_script(link, "CREATE SCHEMA quantd", err));
    return qd_postgres_script(
        link, "CREATE TABLE quantd_schema (version bigint NOT NULL); INSERT INTO quantd_schema VALUES (0)", err);
}

static qd_status connect_and_migrate(qd_postgres_link *link, const char *url, qd_error *err)
{
    QD_TRY(qd_postgres_connect(link, url, err));
    const char *encoding = PQparameterStatus(link->handle, "server_encoding");
    if (encoding && strcmp(encoding, "UTF8") != 0 && strcmp(encoding, "SQL_ASCII") != 0)
        return qd_fail(err, QD_CONFLICT, NULL,
                       "the database's encoding, %s, cannot hold every name; create it with ENCODING 'UTF8'", encoding);
    link->timeout_ms = MIGRATION_MS;
    QD_TRY(qd_postgres_script(link, "SET lock_timeout = 0; SET statement_timeout = 0", err));
    /* This lock makes replicas migrate one at a time, and closing the connection releases it. It is taken before BEGIN,
     * so that the transaction sees the tables that the previous replica created. */
    QD_TRY(qd_postgres_script(link, "SELECT pg_advisory_lock(1903064164, 1)", err));
    QD_TRY(qd_postgres_script(link, "BEGIN ISOLATION LEVEL READ COMMITTED", err));
    QD_TRY(claim_schema(link, err));
    int64_t version = 0;
    QD_TRY(read_version(link, &version, err));
    const bool is_new = version == 0;
    for (; version < QD_SCHEMA_VERSION; version++) {
        QD_TRY(qd_postgres_script(link, qd_migrations[version].postgres, err));
        if (qd_migrations[version].finish)
            QD_TRY(qd_migrations[version].finish(&link->base, err));
        QD_TRY(qd_postgres_script(link, "UPDATE quantd_schema SET version = version + 1", err));
    }
    if (is_new)
        QD_TRY(qd_postgres_script(link, FILL_RESERVE, err));
    /* A restored backup would give out ids a second time, so the sequence is moved up to the clock in microseconds. It
     * is moved only if it is over 10 million behind, which is more ids than running replicas can take during this
     * statement, so it never moves back. */
    return qd_postgres_script(
        link, "SELECT setval('ids', " NOW_US ") FROM ids WHERE last_value < " NOW_US " - 10000000; COMMIT", err);
}

static const qd_driver driver = {
    .close = free,
    .connection_size = sizeof(qd_postgres_link),
    .connect = connect_to,
    .disconnect = disconnect,
    .begin = begin,
    .commit = commit,
    .roll_back = roll_back,
    .run = qd_postgres_run,
    .next_row = next_row,
    .integer = integer,
    .bytes = bytes,
    .new_ids = new_ids,
    .measure = measure,
    .reclaim = reclaim,
};

qd_status qd_postgres_inspect(const char *url, qd_database **out, qd_error *err)
{
    QD_TRY(qd_postgres_check_url(url, err));
    postgres_database *database = calloc(1, sizeof *database + strlen(url) + 1);
    if (!database)
        return qd_store_out_of_memory(err);
    database->base = (qd_database){&driver, "postgresql", true, CONNECTIONS};
    memcpy(database->url, url, strlen(url) + 1);
    *out = &database->base;
    return QD_OK;
}

qd_status qd_postgres_open(const char *url, qd_database **out, qd_error *err)
{
    QD_TRY(qd_postgres_inspect(url, out, err));
    qd_postgres_link link = {.base = {.driver = &driver, .database = *out}};
    const qd_status status = connect_and_migrate(&link, url, err);
    disconnect(&link.base);
    return status == QD_OK ? QD_OK : qd_migration_failed(err);
}
