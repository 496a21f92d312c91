#include "server/host.h"

#include "api/weights/cache.h"
#include "server/http/head.h"
#include "server/store/open.h"

/* Under overload, clients time out and call again, and working for those who have left would keep the queue long. So a
 * call is refused if its client has hung up. A client that closed only its sending side looks the same, which is why
 * only a call that had to wait is checked, and why the refusal is still sent. */
static qd_status take_work_slot(void *state, qd_error *err)
{
    const qd_caller *caller = state;
    bool has_waited = false;
    QD_TRY(qd_work_slots_take(&caller->server->work_slots, &has_waited, err));
    if (!has_waited || !qd_connection_has_hung_up(caller->connection))
        return QD_OK;
    qd_work_slots_release(&caller->server->work_slots);
    return qd_fail(
        err, QD_BUSY, NULL,
        "the client hung up while the call waited for a work slot; retry, and keep the connection open until "
        "the reply has come");
}

static void release_work_slot(void *state)
{
    qd_work_slots_release(&((qd_caller *)state)->server->work_slots);
}

static qd_status check_ready(void *state, qd_error *err)
{
    qd_server *server = ((qd_caller *)state)->server;
    return server->phase == QD_SERVING ? QD_OK : qd_fail(err, QD_UNAVAILABLE, NULL, "the daemon is stopping");
}

static qd_status check_wanted(void *state, bool stops_in_doubt, qd_error *err)
{
    const qd_caller *caller = state;
    if (caller->server->phase == QD_CLOSED)
        return qd_fail(err, QD_UNAVAILABLE, NULL, "the daemon is stopping; nothing changed, so retry shortly");
    if (stops_in_doubt ? qd_connection_has_hung_up(caller->connection) : qd_probe_finds_client_gone(caller->probe))
        return qd_fail(err, QD_BUSY, NULL,
                       "the client hung up, so the work was stopped; retry, and keep the connection open until the "
                       "reply has come");
    return QD_OK;
}

static qd_status note_filling(void *state, uint8_t *buffer, size_t size, size_t filled, qd_error *err)
{
    return qd_account_fill(((qd_caller *)state)->account, buffer, size, filled, err);
}

static qd_status write_metrics(void *state, qd_buffer *out, qd_error *err)
{
    qd_server *server = ((qd_caller *)state)->server;
    const qd_store_stats *store = qd_store_get_stats(server->service.store);
    const qd_cache_stats cache = qd_weight_cache_stats(server->service.weight_cache);
    char build[128];
    snprintf(build, sizeof build, "version=\"%s\",kernels=\"%s\",store=\"%s\"", QD_VERSION,
             qd_kernels_name(server->service.kernels), qd_store_kind(server->service.store));

    const qd_metric metrics[] = {
        {"quantd_build_info", "What is running.", 1, build},
        {"quantd_start_time_seconds", "When the process started, since 1970.", (double)server->start_time, NULL},
        {"quantd_connections", "Open connections.", (double)server->connections.count, NULL},
        {"quantd_connections_cut_total", "Connections closed for stalling, or for staying idle.",
         (double)server->connections.cut_count, NULL},
        {"quantd_log_lines_dropped_total", "Lines that the log's reader was too slow for.",
         (double)qd_log_queue_dropped(server->log.queue), NULL},
        {"quantd_calls", "Calls in progress, which --max-connections bounds.", (double)server->calls, NULL},
        {"quantd_work_running", "Heavy calls that are computing.", (double)server->work_slots.running, NULL},
        {"quantd_work_waiting", "Heavy calls that wait for a work slot.", (double)server->work_slots.waiting, NULL},
        {"quantd_weight_cache_hits_total", "Calls of /linear that found their weight ready.", (double)cache.hits, NULL},
        {"quantd_weight_cache_misses_total", "Calls of /linear that read the store.", (double)cache.misses, NULL},
        {"quantd_weight_cache_evictions_total", "Weights dropped to make room.", (double)cache.evictions, NULL},
        {"quantd_weight_cache_size_bytes", "What the cache holds, which --weight-cache bounds.", (double)cache.size,
         NULL},
        {"quantd_memory_budget_bytes", "The value of --max-memory.", (double)server->memory.budget, NULL},
        {"quantd_memory_held_bytes", "Memory that calls hold.", (double)server->memory.used, NULL},
        {"quantd_memory_idle_bytes", "Memory kept for the next large call.", (double)server->memory.idle, NULL},
        {"quantd_store_writes_total", "Writes to the store.", (double)store->writes, NULL},
        {"quantd_store_commits_total", "Commits, each of one or more writes.", (double)store->commits, NULL},
        {"quantd_store_commit_seconds_total", "Time spent committing.", (double)store->commit_us / 1e6, NULL},
        {"quantd_store_failures_total", "Failures of the store.", (double)store->failures, NULL},
        {"quantd_store_sessions", "Sessions, as last measured.", (double)store->sessions, NULL},
        {"quantd_store_size_bytes", "Stored bytes, as last measured.", (double)store->stored_bytes, NULL},
        {"quantd_store_receipt_size_bytes", "The stored bytes that are receipts.", (double)store->receipt_bytes, NULL},
        {"quantd_store_disk_size_bytes", "The size of the store's files or tables.", (double)store->disk_bytes, NULL},
        {"quantd_store_receipt_hits_total", "Calls whose Idempotency-Key had a receipt.", (double)store->found_receipts,
         NULL},
        {"quantd_store_pool_waits_total", "Waits for a connection to the store.", (double)store->pool_waits, NULL},
        {"quantd_store_pool_wait_seconds_total", "Time spent in those waits.", (double)store->pool_wait_us / 1e6, NULL},
        {"quantd_store_queued_writes", "Writes to sessions that wait or run, on PostgreSQL.",
         (double)store->queued_writes, NULL},
        {"quantd_store_queue_wait_seconds_total", "Time that writes waited for others to their session, on PostgreSQL.",
         (double)store->queue_wait_us / 1e6, NULL},
    };
    for (size_t i = 0; i < QD_COUNT(metrics); i++)
        QD_TRY(qd_metric_write(&metrics[i], out, err));
    return qd_metrics_write(&server->metrics, out, err);
}

static void put_limits(void *state, qd_value *limits)
{
    const qd_options *options = &((qd_caller *)state)->server->options;
    qd_put_int(limits, "max_http_head_bytes", QD_MAX_HEAD_BYTES);
    qd_put_int(limits, "max_memory", (int64_t)options->max_memory);
    qd_put_int(limits, "weight_cache", (int64_t)options->weight_cache);
    qd_put_int(limits, "max_connections", (int64_t)options->max_connections);
    qd_put_int(limits, "max_work", (int64_t)options->max_work);
    qd_put_double(limits, "queue_timeout", options->queue_timeout);
    qd_put_double(limits, "client_timeout", options->client_timeout);
    qd_put_int(limits, "min_rate", (int64_t)options->min_rate);
    qd_put_int_or_null(limits, "max_sessions", options->max_sessions != 0, (int64_t)options->max_sessions);
    qd_put_int_or_null(limits, "max_calibrators", options->max_calibrators != 0, (int64_t)options->max_calibrators);
    qd_put_int_or_null(limits, "max_stored", options->max_stored != 0, (int64_t)options->max_stored);
    qd_put_double(limits, "receipt_ttl", options->receipt_ttl);
}

qd_host qd_caller_host(qd_caller *caller)
{
    return (qd_host){take_work_slot, release_work_slot, check_ready, write_metrics,     put_limits,
                     check_wanted,   note_filling,      caller,      caller->request_id};
}
