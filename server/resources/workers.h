/* The pool of threads that a large tensor is split over. Many calls may use the pool at once. A calling thread also
 * runs its own tasks, so its call makes progress even while every worker is busy with another call. */
#ifndef QD_SERVER_RESOURCES_WORKERS_H
#define QD_SERVER_RESOURCES_WORKERS_H

#include "core/common.h"
#include "quantd/context.h"

/* `threads` includes the calling thread, so the pool starts `threads - 1` workers. */
qd_status qd_workers_start(size_t threads, const qd_workers **out, qd_error *err);

/* Accepts NULL. Call this even after a failed start. No call may be using the pool. */
void qd_workers_stop(const qd_workers *workers);

#endif
