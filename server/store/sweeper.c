/* The sweeper's thread. It sweeps every second, and at once when something has been deleted. */
#include <stdio.h>

#include "server/store/clock.h"
#include "server/store/internal.h"

enum {
    ROUND_MS = 1000,
    REST_MS = 20, /* Between rounds, so that a stream of small deletes is swept in batches. */
};

typedef struct reclaiming {
    uint64_t swept_bytes;
    bool has_more;
} reclaiming;

static qd_status reclaim(qd_txn *txn, void *state, qd_error *err)
{
    reclaiming *space = state;
    return txn->store->database->driver->reclaim(txn->connection, space->swept_bytes, &space->has_more, err);
}

static bool is_stopping(qd_sweeper *sweeper)
{
    pthread_mutex_lock(&sweeper->mutex);
    const bool stopping = sweeper->is_stopping;
    pthread_mutex_unlock(&sweeper->mutex);
    return stopping;
}

static qd_status write_down_notes(qd_store *store, qd_error *err)
{
    QD_TRY(qd_renew_leases(store, err));
    const qd_status status = qd_record_uses(store, err);
    return status == QD_FULL ? QD_OK : status;
}

static qd_status run_round(qd_store *store, qd_error *err)
{
    qd_sweep sweep = {.step_rows = QD_SWEEP_ROWS};
    int64_t noted_ms = 0;
    for (bool has_more = true; has_more && !is_stopping(&store->sweeper);) {
        if (noted_ms == 0 || qd_steady_ms() - noted_ms >= ROUND_MS / 4) {
            QD_TRY(write_down_notes(store, err));
            noted_ms = qd_steady_ms();
        }
        QD_TRY(qd_sweep_step(store, &sweep, &has_more, err));
        if (!has_more) {
            reclaiming space = {.swept_bytes = sweep.swept_bytes};
            sweep.swept_bytes = 0;
            QD_TRY(qd_run_in_background(store, QD_ACCESS_DIRECT, reclaim, &space, err));
            has_more = space.has_more;
        }
    }
    return QD_OK;
}

static void warn(const qd_store *store, const qd_error *err)
{
    char message[QD_DETAIL_SIZE + 64];
    snprintf(message, sizeof message, "the sweep failed, and is tried again every second: %s", err->detail);
    if (store->options.warn)
        store->options.warn(store->options.warn_state, message);
}

/* Marks the requests up to `*request` as served, waits for the next round, and returns false to stop. */
static bool rest(qd_sweeper *sweeper, uint64_t *request)
{
    const struct timespec earliest = qd_deadline_after(REST_MS);
    const struct timespec latest = qd_deadline_after(ROUND_MS);
    pthread_mutex_lock(&sweeper->mutex);
    sweeper->completed = *request;
    pthread_cond_broadcast(&sweeper->changed);
    for (int waited = 0; waited == 0 && !sweeper->is_stopping;)
        waited = pthread_cond_clockwait(&sweeper->changed, &sweeper->mutex, CLOCK_MONOTONIC,
                                        sweeper->requested > sweeper->completed ? &earliest : &latest);
    *request = sweeper->requested;
    const bool goes_on = !sweeper->is_stopping;
    pthread_mutex_unlock(&sweeper->mutex);
    return goes_on;
}

static void *run(void *state)
{
    qd_store *store = state;
    qd_error err;
    bool was_failing = false;
    uint64_t request = 0;
    do {
        const bool is_failing = run_round(store, &err) != QD_OK;
        if (is_failing && !was_failing)
            warn(store, &err);
        was_failing = is_failing;
    } while (rest(&store->sweeper, &request));
    if (!was_failing)
        write_down_notes(store, &err);
    return NULL;
}

qd_status qd_sweeper_start(qd_store *store, qd_error *err)
{
    QD_TRY(qd_start_store_thread(store, run, &store->sweeper.thread, err));
    store->sweeper.is_running = true;
    return QD_OK;
}

void qd_sweeper_stop(qd_store *store)
{
    qd_sweeper *sweeper = &store->sweeper;
    if (!sweeper->is_running)
        return;
    pthread_mutex_lock(&sweeper->mutex);
    sweeper->is_stopping = true;
    pthread_cond_broadcast(&sweeper->changed);
    pthread_mutex_unlock(&sweeper->mutex);
    pthread_join(sweeper->thread, NULL);
}

void qd_sweeper_wake(qd_store *store)
{
    qd_sweeper *sweeper = &store->sweeper;
    pthread_mutex_lock(&sweeper->mutex);
    if (sweeper->requested++ == sweeper->completed)
        pthread_cond_broadcast(&sweeper->changed);
    pthread_mutex_unlock(&sweeper->mutex);
}

bool qd_sweeper_wait(qd_store *store, int64_t most_ms)
{
    qd_sweeper *sweeper = &store->sweeper;
    const struct timespec deadline = qd_deadline_after(most_ms);
    pthread_mutex_lock(&sweeper->mutex);
    const uint64_t request = sweeper->requested;
    for (int waited = 0; waited == 0 && sweeper->completed < request;)
        waited = pthread_cond_clockwait(&sweeper->changed, &sweeper->mutex, CLOCK_MONOTONIC, &deadline);
    const bool is_done = sweeper->completed >= request;
    pthread_mutex_unlock(&sweeper->mutex);
    return is_done;
}
