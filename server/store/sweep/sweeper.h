/* The sweeper: a thread that sweeps every second, and sooner when a sweep is requested. */
#ifndef QD_SERVER_STORE_SWEEP_SWEEPER_H
#define QD_SERVER_STORE_SWEEP_SWEEPER_H

#include "api/store.h"

qd_status qd_sweeper_start(qd_store *store, qd_error *err);

/* Waits for the thread to end. Does nothing if it never started. */
void qd_sweeper_stop(qd_store *store);

#endif
