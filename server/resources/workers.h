/* The threads that a large tensor is split over. Many calls may use them at once. Each caller works on its own tasks
 * too, so it ends even if every thread is busy with another's. */
#ifndef QD_SERVER_RESOURCES_WORKERS_H
#define QD_SERVER_RESOURCES_WORKERS_H

#include "core/common.h"
#include "quantd/context.h"

typedef struct qd_worker_pool qd_worker_pool;

/* `threads` counts the caller, so one fewer are started. */
qd_worker_pool *qd_worker_pool_new(size_t threads, qd_error *err);
void qd_worker_pool_free(qd_worker_pool *pool); /* Accepts NULL. No call may be using it. */

const qd_workers *qd_worker_pool_workers(const qd_worker_pool *pool);

#endif
