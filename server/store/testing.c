#include "server/store/testing.h"

#include "server/store/internal.h"

void qd_store_fail_step(qd_store *store, int64_t n, qd_status status, bool persists)
{
    store->steps_to_fault = n;
    store->fault_persists = persists;
    store->fault = n > 0 ? status : QD_OK;
}

bool qd_store_step_failed(const qd_store *store)
{
    return store->fault != QD_OK && store->steps_to_fault <= 0;
}

qd_status qd_injected_fault(const qd_txn *txn, qd_error *err)
{
    qd_store *store = txn->store;
    const qd_status fault = store->fault;
    if (fault == QD_OK || txn->is_background || txn->access == QD_ACCESS_READ)
        return QD_OK;
    const int64_t left = --store->steps_to_fault;
    if (left > 0 || (left < 0 && !store->fault_persists))
        return QD_OK;
    qd_set_error(err, fault, NULL, "a test made the store fail");
    return fault;
}

void qd_store_skip_time(qd_store *store, int64_t ms)
{
    store->skipped_ms += ms;
}

bool qd_store_sweep_now(qd_store *store)
{
    qd_sweeper_wake(store);
    return qd_sweeper_wait(store, 60000);
}
