#include "server/store/open.h"

#include <stdlib.h>

#include "server/store/internal.h"
#include "server/store/sqlite/sqlite_file.h"

static bool is_postgres_url(const char *location)
{
    return strncmp(location, "postgresql://", 13) == 0 || strncmp(location, "postgres://", 11) == 0;
}

static qd_status open_database(const char *location, qd_database **out, qd_error *err)
{
    if (is_postgres_url(location))
        return qd_postgres_open(location, out, err);
    if (strcmp(location, "memory") == 0)
        return qd_sqlite_open_memory(out, err);
    /* Neither is repeated, since it may hold a password. */
    if (strstr(location, "://") || strstr(location, "password="))
        return qd_fail(err, QD_INVALID, NULL, "the store must be a file's path, 'memory', or a postgresql:// URL");
    return qd_sqlite_open_file(location, out, err);
}

static qd_status measure(qd_txn *txn, void *state, qd_error *err)
{
    (void)state;
    return qd_measure_totals(txn, err);
}

static qd_status start(qd_store *store, const char *location, qd_error *err)
{
    QD_TRY(open_database(location, &store->database, err));
    qd_database *database = store->database;
    store->pool.limit = database->default_connections;
    if (store->pool.limit > 0 && store->options.connections > 0)
        store->pool.limit = store->options.connections;
    if (!database->is_shared) {
        QD_TRY(database->driver->connect(database, true, &store->writer.connection, err));
        QD_TRY(qd_writer_start(store, err));
    }
    QD_TRY(qd_run_in_background(store, QD_ACCESS_READ, measure, NULL, err));
    return qd_sweeper_start(store, err);
}

qd_status qd_store_open(const qd_store_options *options, qd_store **out, qd_error *err)
{
    qd_store *store = malloc(sizeof *store);
    if (!store)
        return qd_store_out_of_memory(err);
    *store = (qd_store){
        .options = *options,
        .pool = {.mutex = PTHREAD_MUTEX_INITIALIZER, .has_room = PTHREAD_COND_INITIALIZER},
        .writer = {.mutex = PTHREAD_MUTEX_INITIALIZER},
        .sweeper = {.mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER},
        .uses = {.mutex = PTHREAD_MUTEX_INITIALIZER},
        .holds = {.mutex = PTHREAD_MUTEX_INITIALIZER},
    };
    store->options.location = NULL;

    const qd_status status = start(store, options->location, err);
    if (status == QD_OK)
        *out = store;
    else
        qd_store_close(store);
    return status;
}

void qd_store_close(qd_store *store)
{
    if (!store)
        return;
    qd_sweeper_stop(store);
    qd_free_leases(store);
    qd_writer_stop(store);
    free(store->uses.items);
    if (store->database) {
        /* The writer goes last, since the last connection to close folds SQLite's log into the file. */
        qd_connection_pool_drain(store);
        if (store->writer.connection)
            store->database->driver->disconnect(store->writer.connection);
        store->database->driver->close(store->database);
    }
    free(store);
}

qd_status qd_store_backup(const char *location, const char *destination, qd_error *err)
{
    if (strstr(location, "://") || strcmp(location, "memory") == 0)
        return qd_fail(err, QD_INVALID, NULL, "only a store in a file can be backed up; for PostgreSQL, use pg_dump");
    return qd_sqlite_backup(location, destination, err);
}

qd_status qd_store_ping(qd_store *store, qd_error *err)
{
    return qd_store_read(store, measure, NULL, err);
}

const char *qd_store_kind(const qd_store *store)
{
    return store->database->kind;
}

qd_store_stats qd_store_get_stats(qd_store *store)
{
    return (qd_store_stats){
        .writes = store->writes,
        .commits = store->commits,
        .failures = store->failures,
        .commit_seconds = (double)store->commit_us / 1e6,
        .sessions = store->sessions,
        .stored_bytes = store->stored_bytes,
    };
}
