#include "server/store/open.h"

#include "server/store/drivers/sqlite/backup.h"
#include "server/store/queues/dispatch.h"
#include "server/store/sweeper.h"
#include "server/store/tables/leases.h"
#include "server/store/transactions/totals.h"
#include "server/store/verify.h"

static bool is_postgres(const char *location)
{
    return strncmp(location, "postgresql://", 13) == 0 || strncmp(location, "postgres://", 11) == 0;
}

static qd_status check_location(const char *location, qd_error *err)
{
    /* This error does not quote the location, which may contain a password. */
    if (!is_postgres(location) && (strstr(location, "://") || strstr(location, "password=")))
        return qd_fail(err, QD_INVALID, NULL, "the store must be a file's path, 'memory', or a postgresql:// URL");
    return QD_OK;
}

static qd_status open_database(const char *location, qd_database **out, qd_error *err)
{
    QD_TRY(check_location(location, err));
    if (is_postgres(location))
        return qd_postgres_open(location, out, err);
    return qd_sqlite_open(strcmp(location, "memory") == 0 ? NULL : location, out, err);
}

static qd_status start(qd_store *store, const char *location, qd_error *err)
{
    QD_TRY(open_database(location, &store->context.database, err));
    const qd_database *database = store->context.database;
    store->pool.limit = database->default_connections;
    if (store->pool.limit > 0 && store->context.options.connections > 0)
        store->pool.limit = store->context.options.connections;
    sem_init(&store->pool.places, 0, (unsigned)store->pool.limit);
    if (!database->is_shared)
        QD_TRY(qd_writer_start(&store->writer, err));
    QD_TRY(qd_run_in_background(store, QD_ACCESS_READ, qd_measure_totals, NULL, err));
    return qd_sweeper_start(store, err);
}

qd_status qd_store_open(const qd_store_options *options, qd_store **out, qd_error *err)
{
    qd_store *store = calloc(1, sizeof *store);
    if (!store)
        return qd_store_out_of_memory(err);
    store->context.options = *options;
    store->context.options.location = NULL;
    if (options->receipt_ms == 0)
        store->context.options.receipt_ms = INT64_C(24) * 60 * 60 * 1000;
    store->context.sweeps =
        (qd_sweep_requests){.mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    store->pool = (qd_connection_pool){
        .context = &store->context, .mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    store->writer = (qd_writer){.context = &store->context, .mutex = PTHREAD_MUTEX_INITIALIZER};
    store->session_queue = (qd_session_queue){.pool = &store->pool, .mutex = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&store->session_queue.jobs);
    pthread_mutex_init(&store->context.uses.mutex, NULL);
    pthread_mutex_init(&store->context.visits.mutex, NULL);
    pthread_mutex_init(&store->leases_mutex, NULL);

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
    /* The writer closes last, because SQLite's last connection copies the write-ahead log into the main file. */
    qd_connection_pool_close(&store->pool);
    qd_writer_stop(&store->writer);
    if (store->context.database)
        store->context.database->driver->close(store->context.database);
    free(store);
}

qd_status qd_store_verify(const char *location, qd_verification *verification, qd_error *err)
{
    QD_TRY(check_location(location, err));
    if (strcmp(location, "memory") == 0)
        return qd_fail(err, QD_INVALID, NULL,
                       "a store in memory cannot be verified; name a file or a postgresql:// URL");
    qd_database *database = NULL;
    qd_status status = is_postgres(location) ? qd_postgres_inspect(location, &database, err)
                                             : qd_sqlite_inspect(location, &database, err);
    if (status == QD_OK)
        status = qd_verify(database, verification, err);
    if (database)
        database->driver->close(database);
    return status;
}

qd_status qd_store_backup(const char *location, const char *destination, qd_error *err)
{
    if (strstr(location, "://") || strcmp(location, "memory") == 0)
        return qd_fail(err, QD_INVALID, NULL, "only a store in a file can be backed up; for PostgreSQL, use pg_dump");
    QD_TRY(qd_sqlite_check_destination(destination, err));
    QD_TRY(qd_store_verify(location, &(qd_verification){0}, err));
    return qd_sqlite_backup(location, destination, err);
}

qd_status qd_store_ping(qd_store *store, qd_error *err)
{
    return qd_store_read(store, qd_measure_totals, NULL, err);
}

const char *qd_store_kind(const qd_store *store)
{
    return store->context.database->kind;
}

const qd_store_stats *qd_store_get_stats(const qd_store *store)
{
    return &store->context.stats;
}
