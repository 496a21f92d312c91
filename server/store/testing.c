#include "server/store/testing.h"

#include "server/store/queues/dispatch.h"

void qd_store_fail_step(qd_store *store, int64_t n, qd_status status, bool persists)
{
    store->context.steps_to_fault = n;
    store->context.fault_persists = persists;
    store->context.fault = n > 0 ? status : QD_OK;
}

bool qd_store_step_failed(const qd_store *store)
{
    return store->context.fault != QD_OK && store->context.steps_to_fault <= 0;
}

void qd_store_skip_time(qd_store *store, int64_t ms)
{
    store->context.skipped_ms += ms;
}

bool qd_store_awaits_room(const qd_store *store)
{
    return qd_is_short_of_room(store);
}

bool qd_store_sweep_now(qd_store *store)
{
    qd_request_sweep(&store->context.sweeps);
    return qd_await_sweep(&store->context.sweeps, 60000, NULL, NULL);
}
