/* The bound on heavy work: a semaphore that serves its waiters in the order they came, and lets them give up. */
#ifndef QD_SERVER_RESOURCES_WORK_SLOTS_H
#define QD_SERVER_RESOURCES_WORK_SLOTS_H

#include <pthread.h>
#include <sys/queue.h>

#include "core/common.h"

typedef struct qd_work_slots {
    pthread_mutex_t lock;
    TAILQ_HEAD(, qd_work_slot_waiter) queue;
    size_t places;
    double patience; /* In seconds. */
    bool is_closed;
    /* May be read without the lock. */
    _Atomic size_t running;
    _Atomic size_t waiting;
} qd_work_slots;

void qd_work_slots_init(qd_work_slots *gate, size_t places, double patience);

/* QD_BUSY if no place came free in time, and QD_UNAVAILABLE once the gate is closed. */
qd_status qd_work_slots_take(qd_work_slots *gate, bool *has_waited, qd_error *err);
void qd_work_slots_release(qd_work_slots *gate);

void qd_work_slots_close(qd_work_slots *gate); /* Sends the waiters away. */

#endif
