/* Work slots limit how many heavy calls compute at once (--max-work). They are a semaphore whose waiters are served in
 * order of arrival, and give up after a timeout. */
#ifndef QD_SERVER_RESOURCES_WORK_SLOTS_H
#define QD_SERVER_RESOURCES_WORK_SLOTS_H

#include <pthread.h>
#include <sys/queue.h>

#include "core/common.h"

typedef struct qd_work_slots {
    pthread_mutex_t lock;
    TAILQ_HEAD(, qd_work_slot_waiter) queue;
    size_t count;
    double timeout; /* How many seconds a call may wait for a slot. */
    bool is_closed;
    /* The metrics read these two without the lock. */
    _Atomic size_t running;
    _Atomic size_t waiting;
} qd_work_slots;

void qd_work_slots_init(qd_work_slots *slots, size_t count, double timeout);

/* Takes a slot, waiting if none is free. The wait ends with QD_BUSY at the timeout, or with QD_UNAVAILABLE once the
 * slots are closed. */
qd_status qd_work_slots_take(qd_work_slots *slots, bool *has_waited, qd_error *err);
void qd_work_slots_release(qd_work_slots *slots);

void qd_work_slots_close(qd_work_slots *slots); /* Ends every wait, now and from now on, for shutdown. */

#endif
