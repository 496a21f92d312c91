/* The sweeper: a thread that deletes what has expired or been abandoned, every second and sooner on request. It works
 * in steps of one short transaction each, so that other writers hardly wait, and so that a step fits in the space that
 * is reserved for a full disk. */
#ifndef QD_SERVER_STORE_SWEEPER_H
#define QD_SERVER_STORE_SWEEPER_H

#include "api/store.h"

qd_status qd_sweeper_start(qd_store *store, qd_error *err);

/* Waits for the thread to end. Does nothing if it never started. */
void qd_sweeper_stop(qd_store *store);

#endif
