#include "server/store/sweep/sweeper.h"

#include <stdio.h>

#include "server/store/clock.h"
#include "server/store/sweep/sweep.h"
#include "server/store/tables/leases.h"
#include "server/store/thread.h"
#include "server/store/transactions/dispatch.h"

/* A long sweep pauses this often to renew leases and save uses, so that nothing in use expires meanwhile. */
enum { RENEW_EVERY_MS = 250 };

typedef struct reclaiming {
    uint64_t swept_bytes;
    bool has_more;
} reclaiming;

static qd_status reclaim(qd_txn *txn, void *state, qd_error *err)
{
    reclaiming *space = state;
    return txn->context->database->driver->reclaim(txn->connection, space->swept_bytes, &space->has_more, err);
}

static qd_status renew_leases_and_sessions(qd_store *store, qd_error *err)
{
    QD_TRY(qd_update_leases(store, err));
    const qd_status status = qd_save_uses(store, err);
    return status == QD_FULL ? QD_OK : status;
}

static qd_status run_sweep(qd_store *store, qd_error *err)
{
    qd_sweep sweep = {.step_rows = QD_SWEEP_ROWS};
    int64_t renewed_ms = 0;
    for (bool has_more = true; has_more && !store->context.sweeps.is_stopping;) {
        if (renewed_ms == 0 || qd_steady_ms() - renewed_ms >= RENEW_EVERY_MS) {
            QD_TRY(renew_leases_and_sessions(store, err));
            renewed_ms = qd_steady_ms();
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
    if (store->context.options.warn)
        store->context.options.warn(store->context.options.warn_state, message);
}

static void *run(void *state)
{
    qd_store *store = state;
    qd_error err;
    bool was_failing = false;
    uint64_t served = 0;
    do {
        const bool is_failing = run_sweep(store, &err) != QD_OK;
        if (is_failing && !was_failing)
            warn(store, &err);
        was_failing = is_failing;
    } while (qd_await_next_sweep(&store->context.sweeps, &served));
    if (!was_failing)
        renew_leases_and_sessions(store, &err);
    return NULL;
}

qd_status qd_sweeper_start(qd_store *store, qd_error *err)
{
    QD_TRY(qd_start_store_thread(run, store, &store->sweeper, err));
    store->has_sweeper = true;
    return QD_OK;
}

void qd_sweeper_stop(qd_store *store)
{
    qd_stop_sweeps(&store->context.sweeps);
    if (store->has_sweeper)
        pthread_join(store->sweeper, NULL);
}
