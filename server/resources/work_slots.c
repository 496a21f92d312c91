#include "server/resources/work_slots.h"

#include "api/clock.h"

typedef struct qd_work_slot_waiter {
    TAILQ_ENTRY(qd_work_slot_waiter) link;
    pthread_cond_t wake;
    bool has_slot;
} qd_work_slot_waiter;

void qd_work_slots_init(qd_work_slots *slots, size_t count, double timeout)
{
    *slots = (qd_work_slots){.lock = PTHREAD_MUTEX_INITIALIZER, .count = count, .timeout = timeout};
    TAILQ_INIT(&slots->queue);
}

/* The caller has the lock. */
static bool wait_for_slot(qd_work_slots *slots)
{
    qd_work_slot_waiter waiter = {.wake = PTHREAD_COND_INITIALIZER};
    const struct timespec deadline = qd_deadline_after((int64_t)(slots->timeout * 1000));
    TAILQ_INSERT_TAIL(&slots->queue, &waiter, link);
    slots->waiting++;
    while (!waiter.has_slot && !slots->is_closed &&
           pthread_cond_clockwait(&waiter.wake, &slots->lock, CLOCK_MONOTONIC, &deadline) == 0)
        continue;
    slots->waiting--;
    if (!waiter.has_slot)
        TAILQ_REMOVE(&slots->queue, &waiter, link);
    pthread_cond_destroy(&waiter.wake);
    return waiter.has_slot;
}

qd_status qd_work_slots_take(qd_work_slots *slots, bool *has_waited, qd_error *err)
{
    QD_HOLD(&slots->lock);
    *has_waited = slots->running >= slots->count;
    if (!*has_waited)
        slots->running++;
    if (!*has_waited || wait_for_slot(slots))
        return QD_OK;
    if (slots->is_closed)
        return qd_fail(err, QD_UNAVAILABLE, NULL, "the daemon is stopping; retry shortly");
    return qd_fail(err, QD_BUSY, NULL,
                   "other calls kept the daemon busy for %g seconds; retry shortly, or raise --queue-timeout",
                   slots->timeout);
}

void qd_work_slots_release(qd_work_slots *slots)
{
    QD_HOLD(&slots->lock);
    qd_work_slot_waiter *first = TAILQ_FIRST(&slots->queue);
    if (first) {
        /* The slot goes straight to the first waiter and is never free, so a new call cannot jump the queue. */
        TAILQ_REMOVE(&slots->queue, first, link);
        first->has_slot = true;
        pthread_cond_signal(&first->wake);
    } else {
        slots->running--;
    }
}

void qd_work_slots_close(qd_work_slots *slots)
{
    QD_HOLD(&slots->lock);
    slots->is_closed = true;
    for (qd_work_slot_waiter *waiter = TAILQ_FIRST(&slots->queue); waiter; waiter = TAILQ_NEXT(waiter, link))
        pthread_cond_signal(&waiter->wake);
}
