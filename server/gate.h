/* The bound on heavy work: a semaphore that serves its waiters in the order they came, and lets them give up. */
#ifndef QD_SERVER_GATE_H
#define QD_SERVER_GATE_H

#include <pthread.h>
#include <sys/queue.h>

#include "core/common.h"

typedef struct qd_gate {
    pthread_mutex_t lock;
    TAILQ_HEAD(, qd_gate_waiter) queue;
    size_t places;
    double patience; /* In seconds. */
    bool is_closed;
    /* May be read without the lock. */
    _Atomic size_t running;
    _Atomic size_t waiting;
} qd_gate;

void qd_gate_init(qd_gate *gate, size_t places, double patience);

/* QD_BUSY if no place came free in time, and QD_UNAVAILABLE once the gate is closed. */
qd_status qd_gate_enter(qd_gate *gate, bool *has_waited, qd_error *err);
void qd_gate_leave(qd_gate *gate);

void qd_gate_close(qd_gate *gate); /* Sends the waiters away. */

#endif
