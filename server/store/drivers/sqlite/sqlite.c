/* The driver for SQLite, in a file or in memory. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "api/clock.h"
#include "server/store/drivers/driver.h"
#include "server/store/drivers/sqlite/presence.h"
#include "server/store/drivers/sqlite/space.h"

enum {
    SPARE_PAGES = 64, /* Shrinking starts when the file has more free pages than this, and then releases them all. */
    READERS = 16,
    MOST_CACHED_PAGES = 256, /* This many pages make the 4 MiB of the writer's cache_size. */
    /* The table `ids` holds a ceiling above the ids in use. It is set this far ahead, so that few commits must raise
     * it. */
    IDS_AHEAD = 1 << 20,
};

typedef struct sqlite_database {
    qd_database base;
    qd_sqlite_file file;
} sqlite_database;

typedef struct sqlite_connection {
    qd_sql_connection base;
    sqlite3 *handle;
    sqlite3_stmt *statements[QD_SQL_MAX_STATEMENTS];
    sqlite3_stmt *open;
    /* Only the writing connection uses the members below. */
    qd_sqlite_space space;
    bool has_shrunk; /* Pages have been released, and the files have not yet been cut to match. */
    int64_t last_id;
    int64_t id_ceiling; /* The value in the table `ids`. After a restart, new ids start above it. */
} sqlite_connection;

static sqlite_connection *own(qd_sql_connection *connection)
{
    return (sqlite_connection *)connection;
}

static qd_sqlite_file *file_of(const qd_sql_connection *connection)
{
    return &((sqlite_database *)connection->database)->file;
}

static qd_status failure(sqlite_connection *connection, qd_error *err)
{
    const char *cause = sqlite3_errmsg(connection->handle);
    const int code = sqlite3_extended_errcode(connection->handle);
    if (code == SQLITE_IOERR_SHMSIZE)
        return qd_store_disk_full(err);
    switch (code & 0xff) {
    case SQLITE_FULL:
        connection->space.was_full = true;
        return qd_store_disk_full(err);
    case SQLITE_NOMEM:
        return qd_store_out_of_memory(err);
    case SQLITE_TOOBIG:
        return qd_fail(err, QD_TOO_LARGE, NULL, "a value is too large for the store; use fewer channels");
    case SQLITE_CORRUPT:
    case SQLITE_NOTADB:
        return qd_fail(err, QD_UNAVAILABLE, NULL, "the store's file is damaged (%s); restore a backup", cause);
    case SQLITE_ERROR:
    case SQLITE_CONSTRAINT:
    case SQLITE_MISUSE:
    case SQLITE_RANGE:
        return qd_fail(err, QD_INTERNAL, NULL, "SQLite refused a statement: %s", cause);
    default:
        return qd_fail(err, QD_UNAVAILABLE, NULL, "the store's file cannot be used (%s); check its disk and directory",
                       cause);
    }
}

static void close_statement(sqlite_connection *connection)
{
    sqlite3_reset(connection->open);
    connection->open = NULL;
    connection->base.has_row = false;
}

/* Adapts the shared SQL to SQLite: $1 becomes ?1, and FOR UPDATE is dropped, since a single writer needs no row
 * locks. */
static qd_status prepare(sqlite_connection *connection, const char *text, sqlite3_stmt **out, qd_error *err)
{
    char *own_text = strdup(text);
    if (!own_text)
        return qd_store_out_of_memory(err);
    for (char *mark = strchr(own_text, '$'); mark; mark = strchr(mark, '$'))
        *mark = '?';
    char *lock = strstr(own_text, " FOR UPDATE");
    if (lock)
        *lock = '\0';
    const int code = sqlite3_prepare_v3(connection->handle, own_text, -1, SQLITE_PREPARE_PERSISTENT, out, NULL);
    free(own_text);
    return code == SQLITE_OK ? QD_OK : failure(connection, err);
}

static int bind_argument(sqlite3_stmt *statement, int position, const qd_sql_argument *argument)
{
    const qd_bytes bytes = argument->bytes;
    if (argument->type == QD_SQL_INTEGER)
        return sqlite3_bind_int64(statement, position, argument->integer);
    if (argument->type == QD_SQL_BYTES)
        return sqlite3_bind_blob64(statement, position, bytes.data, bytes.size, SQLITE_STATIC);
    return sqlite3_bind_text64(statement, position, (const char *)bytes.data, bytes.size, SQLITE_STATIC, SQLITE_UTF8);
}

static qd_status next_row(qd_sql_connection *base, qd_error *err)
{
    sqlite_connection *connection = own(base);
    const int code = sqlite3_step(connection->open);
    base->has_row = code == SQLITE_ROW;
    base->changed_rows = sqlite3_changes(connection->handle);
    return code == SQLITE_ROW || code == SQLITE_DONE ? QD_OK : failure(connection, err);
}

static qd_status run(qd_sql_connection *base, const qd_statement *statement, qd_error *err)
{
    sqlite_connection *connection = own(base);
    close_statement(connection);
    size_t slot = 0;
    QD_TRY(qd_find_statement(base, statement->text, &slot, err));
    if (!base->prepared[slot]) {
        QD_TRY(prepare(connection, statement->text, &connection->statements[slot], err));
        base->prepared[slot] = statement->text;
    }
    connection->open = connection->statements[slot];
    for (size_t i = 0; i < statement->argument_count; i++) {
        const int code = bind_argument(connection->open, (int)i + 1, &statement->arguments[i]);
        if (code != SQLITE_OK)
            return qd_fail(err, code == SQLITE_TOOBIG ? QD_TOO_LARGE : QD_INTERNAL, NULL,
                           "the store cannot take a value: %s", sqlite3_errstr(code));
    }
    return next_row(base, err);
}

static int64_t integer(qd_sql_connection *base, int column)
{
    return sqlite3_column_int64(own(base)->open, column);
}

static qd_status bytes(qd_sql_connection *base, int column, qd_bytes *out, qd_error *err)
{
    sqlite_connection *connection = own(base);
    const uint8_t *data = sqlite3_column_blob(connection->open, column);
    if (!data && sqlite3_errcode(connection->handle) == SQLITE_NOMEM)
        return qd_store_out_of_memory(err);
    *out = (qd_bytes){data ? data : (const uint8_t *)"", (size_t)sqlite3_column_bytes(connection->open, column)};
    return QD_OK;
}

static qd_status read_number(sqlite_connection *connection, const char *text, int64_t *out, qd_error *err)
{
    QD_TRY(qd_run_plain(&connection->base, text, err));
    *out = integer(&connection->base, 0);
    close_statement(connection);
    return QD_OK;
}

static qd_status run_script(sqlite_connection *connection, const char *script, qd_error *err)
{
    close_statement(connection);
    return sqlite3_exec(connection->handle, script, NULL, NULL, NULL) == SQLITE_OK ? QD_OK : failure(connection, err);
}

static qd_status begin(qd_sql_connection *base, int64_t *now_ms, qd_error *err)
{
    QD_TRY(qd_sqlite_check_presence(file_of(base), err));
    qd_sqlite_prepare_log(&own(base)->space);
    *now_ms = qd_clock_us(CLOCK_REALTIME) / 1000;
    return qd_run_plain(base, base->access == QD_ACCESS_READ ? "BEGIN" : "BEGIN IMMEDIATE", err);
}

static void roll_back(qd_sql_connection *base)
{
    sqlite_connection *connection = own(base);
    qd_error ignored;
    close_statement(connection);
    if (!sqlite3_get_autocommit(connection->handle))
        qd_run_plain(base, "ROLLBACK", &ignored);
}

static qd_status prepare_commit(sqlite_connection *connection, int64_t *id_ceiling, qd_error *err)
{
    if (!connection->space.file)
        return QD_OK;
    /* A QD_ACCESS_REMOVE transaction does not raise the stored ceiling of ids, which could need disk space. That is
     * safe because it takes ids only for leases and receipts, and clients never see those ids. */
    if (connection->last_id > *id_ceiling && connection->base.access == QD_ACCESS_WRITE) {
        *id_ceiling = connection->last_id + IDS_AHEAD;
        QD_TRY(QD_RUN(&connection->base, err, "UPDATE ids SET ceiling = $1", qd_sql_int(*id_ceiling)));
    }
    int64_t pages = 0;
    QD_TRY(read_number(connection, "PRAGMA page_count", &pages, err));
    const bool has_room = qd_sqlite_make_room(&connection->space, pages);
    return has_room || connection->base.access == QD_ACCESS_REMOVE ? QD_OK : qd_store_disk_full(err);
}

static qd_status commit(qd_sql_connection *base, qd_error *err)
{
    sqlite_connection *connection = own(base);
    int64_t id_ceiling = connection->id_ceiling;
    if (prepare_commit(connection, &id_ceiling, err) == QD_OK && qd_run_plain(base, "COMMIT", err) == QD_OK) {
        connection->id_ceiling = id_ceiling;
        return QD_OK;
    }
    /* If only the fsync failed, the commit is already in the write-ahead log, and recovery after a crash might find
     * it. */
    if (sqlite3_extended_errcode(connection->handle) == SQLITE_IOERR_FSYNC)
        qd_set_error(err, QD_OUTCOME_UNKNOWN, NULL,
                     "the store's disk failed during the commit, so the call may or may not count; repeat it with the "
                     "same Idempotency-Key");
    roll_back(base);
    return qd_failure(err);
}

static qd_status new_ids(qd_sql_connection *base, int64_t *ids, size_t count, qd_error *err)
{
    (void)err;
    for (size_t i = 0; i < count; i++)
        ids[i] = ++own(base)->last_id;
    return QD_OK;
}

static qd_status measure(qd_sql_connection *base, uint64_t *size, qd_error *err)
{
    (void)err;
    *size = qd_sqlite_size_on_disk(&own(base)->space);
    return QD_OK;
}

static qd_status reclaim(qd_sql_connection *base, uint64_t swept_bytes, bool *has_more, qd_error *err)
{
    (void)swept_bytes;
    sqlite_connection *connection = own(base);
    int64_t free_pages = 0;
    QD_TRY(qd_sqlite_check_presence(file_of(base), err));
    QD_TRY(read_number(connection, "PRAGMA freelist_count", &free_pages, err));
    *has_more = free_pages > (connection->has_shrunk ? 0 : SPARE_PAGES);
    if (*has_more) {
        qd_sqlite_prepare_log(&connection->space);
        connection->has_shrunk = true;
        /* Each page that the vacuum moves is written to the write-ahead log, along with the page that points to it. On
         * a nearly full disk, the log's reserved space has room for 48 such moves. */
        const bool is_short = qd_sqlite_is_short_of_space(&connection->space);
        return run_script(connection, is_short ? "PRAGMA incremental_vacuum(48)" : "PRAGMA incremental_vacuum(256)",
                          err);
    }
    if (qd_sqlite_trim(&connection->space, connection->has_shrunk))
        connection->has_shrunk = false;
    return QD_OK;
}

/* All migrations run in one transaction, so a crash leaves the file as it was, or empty if it was new. */
static qd_status migrate(sqlite_connection *connection, int64_t version, qd_error *err)
{
    char script[128];
    snprintf(script, sizeof script,
             "PRAGMA page_size = %d; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA application_id = %d",
             QD_SQLITE_PAGE_BYTES, QD_APPLICATION_ID);
    QD_TRY(run_script(connection, "BEGIN", err));
    const bool is_new = version == 0;
    if (is_new)
        QD_TRY(run_script(connection, script, err));
    for (; version < QD_SCHEMA_VERSION; version++) {
        QD_TRY(run_script(connection, qd_migrations[version].sqlite, err));
        if (qd_migrations[version].finish)
            QD_TRY(qd_migrations[version].finish(&connection->base, err));
    }
    /* As with any write, the main file must have room before the commit, or the log could never be emptied. */
    int64_t pages = 0;
    QD_TRY(read_number(connection, "PRAGMA page_count", &pages, err));
    if (!is_new && !qd_sqlite_make_room(&connection->space, pages))
        return qd_store_disk_full(err);
    snprintf(script, sizeof script, "PRAGMA user_version = %d; COMMIT; PRAGMA wal_checkpoint", QD_SCHEMA_VERSION);
    return run_script(connection, script, err);
}

static qd_status set_up_writer(sqlite_connection *connection, qd_error *err)
{
    int64_t version = 0;
    QD_TRY(read_number(connection, "PRAGMA user_version", &version, err));
    /* qd_sqlite_claim checked the version in the main file, but a newer quantd that crashed may have written its
     * version only to the write-ahead log. Closing must then not copy that log into the file. */
    if (connection->space.file && qd_sqlite_check_version(connection->space.file->path, version, err) != QD_OK) {
        sqlite3_db_config(connection->handle, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, NULL);
        return qd_failure(err);
    }
    QD_TRY(run_script(connection, "PRAGMA synchronous = FULL; PRAGMA secure_delete = FAST", err));
    if (version < QD_SCHEMA_VERSION && migrate(connection, version, err) != QD_OK)
        return version > 0 ? qd_migration_failed(err) : qd_failure(err);
    QD_TRY(run_script(
        connection, "PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 16777216; PRAGMA cache_size = -4096", err));
    QD_TRY(run_script(connection, qd_sqlite_temporary_tables, err));
    qd_sqlite_watch_log(&connection->space);

    /* Ids start at the clock in microseconds, so that neither a restored backup nor a new store in memory repeats
     * one. */
    QD_TRY(read_number(connection, "SELECT ceiling FROM ids", &connection->id_ceiling, err));
    const int64_t now_us = qd_clock_us(CLOCK_REALTIME);
    connection->last_id = now_us > connection->id_ceiling ? now_us : connection->id_ceiling;
    if (connection->space.file)
        qd_sqlite_note_files(connection->space.file);
    return QD_OK;
}

/* The log belongs to the file that the daemon opened. If it were left beside another file, or copied into one, it would
 * damage that file. */
static void drop_stray_log(sqlite_connection *connection)
{
    const qd_sqlite_file *file = connection->space.file;
    qd_error ignored;
    if (!file || qd_sqlite_check_presence(file, &ignored) == QD_OK)
        return;
    sqlite3_db_config(connection->handle, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, NULL);
    if (qd_sqlite_is_overwritten(file))
        (void)!ftruncate(file->log_descriptor, 0);
    else
        sqlite3_wal_checkpoint_v2(connection->handle, "main", SQLITE_CHECKPOINT_TRUNCATE, NULL, NULL);
}

static void disconnect(qd_sql_connection *base)
{
    sqlite_connection *connection = own(base);
    for (size_t i = 0; i < QD_SQL_MAX_STATEMENTS; i++)
        sqlite3_finalize(connection->statements[i]);
    drop_stray_log(connection);
    sqlite3_close(connection->handle);
}

static qd_status set_up(sqlite_connection *connection, qd_sqlite_file *file, bool writes, qd_error *err)
{
    const int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX;
    if (sqlite3_open_v2(file->path ? file->path : ":memory:", &connection->handle, flags, NULL) != SQLITE_OK)
        return failure(connection, err);
    sqlite3_busy_timeout(connection->handle, QD_SQLITE_BUSY_MS);
    QD_TRY(run_script(connection, "PRAGMA temp_store = MEMORY", err));
    if (!writes)
        return run_script(connection, "PRAGMA query_only = ON; PRAGMA cache_size = -512", err);
    connection->space = (qd_sqlite_space){.handle = connection->handle, .file = file->path ? file : NULL};
    return set_up_writer(connection, err);
}

/* Makes SQLite allocate each connection's page cache as one block. Pages allocated one by one would come from the
 * malloc arenas of all the threads that use the connection, and each arena would keep that memory. SQLite's memory
 * statistics are turned off because they take a global lock, and nothing reads them. */
static void configure_library(void)
{
    sqlite3_config(SQLITE_CONFIG_PAGECACHE, NULL, 0, MOST_CACHED_PAGES);
    sqlite3_config(SQLITE_CONFIG_MEMSTATUS, 0);
}

static qd_status connect_to(qd_sql_connection *base, bool writes, qd_error *err)
{
    qd_sqlite_file *file = file_of(base);
    QD_TRY(qd_sqlite_check_presence(file, err));
    const qd_status status = set_up(own(base), file, writes, err);
    if (status != QD_OK && status != QD_CONFLICT && writes && file->path)
        qd_prefix_error(err, "the store '%s' cannot be opened", file->path);
    /* The page cache's block was allocated before cache_size was set, so it is freed to be allocated at the right
     * size. */
    if (status == QD_OK)
        sqlite3_db_release_memory(own(base)->handle);
    return status;
}

static void close_database(void *base)
{
    qd_sqlite_release(&((sqlite_database *)base)->file);
    free(base);
}

static const qd_driver driver = {
    .close = close_database,
    .connection_size = sizeof(sqlite_connection),
    .connect = connect_to,
    .disconnect = disconnect,
    .begin = begin,
    .commit = commit,
    .roll_back = roll_back,
    .run = run,
    .next_row = next_row,
    .integer = integer,
    .bytes = bytes,
    .new_ids = new_ids,
    .measure = measure,
    .reclaim = reclaim,
};

/* A store in memory has no pool of readers, because a ":memory:" database is private to one connection. SQLite's
 * shareable kind of memory database is limited to 1 GiB. */
static qd_status new_database(const char *path, qd_database **out, qd_error *err)
{
    static pthread_once_t is_configured = PTHREAD_ONCE_INIT;
    pthread_once(&is_configured, configure_library);
    sqlite_database *database = malloc(sizeof *database);
    if (!database)
        return qd_store_out_of_memory(err);
    database->base = (qd_database){&driver, path ? "sqlite" : "memory", .default_connections = path ? READERS : 0};
    database->file = (qd_sqlite_file){.descriptor = -1, .log_descriptor = -1};
    *out = &database->base;
    return QD_OK;
}

qd_status qd_sqlite_open(const char *path, qd_database **out, qd_error *err)
{
    QD_TRY(new_database(path, out, err));
    return path ? qd_sqlite_claim(path, &((sqlite_database *)*out)->file, err) : QD_OK;
}

qd_status qd_sqlite_inspect(const char *path, qd_database **out, qd_error *err)
{
    QD_TRY(new_database(path, out, err));
    QD_TRY(qd_sqlite_check_file(path, err));
    return qd_sqlite_resolve(path, &((sqlite_database *)*out)->file, err);
}
