/* The pool of threads that a large tensor is split over. Many calls may use the pool at once. A calling thread also
 * runs its own tasks, so its call makes progress even while every worker is busy with another call. */
#ifndef QD_SERVER_RESOURCES_WORKERS_H
#define QD_SERVER_RESOURCES_WORKERS_H

#include "core/common.h"
#include "quantd/context.h"

typedef struct qd_worker_pool qd_worker_pool;

/* `threads` includes the calling thread, so the pool starts `threads - 1` workers. */
qd_worker_pool *qd_worker_pool_new(size_t threads, qd_error *err);
void qd_worker_pool_free(qd_worker_pool *pool); /* Accepts NULL. No call may be using the pool. */

const qd_workers *qd_worker_pool_workers(const qd_worker_pool *pool);

#endif
