#include "server/resources/work_slots.h"

#include <time.h>

typedef struct qd_work_slot_waiter {
    TAILQ_ENTRY(qd_work_slot_waiter) link;
    pthread_cond_t wake;
    bool has_place;
} qd_work_slot_waiter;

void qd_work_slots_init(qd_work_slots *gate, size_t places, double patience)
{
    *gate = (qd_work_slots){.lock = PTHREAD_MUTEX_INITIALIZER, .places = places, .patience = patience};
    TAILQ_INIT(&gate->queue);
}

static struct timespec time_after(double seconds)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    const int64_t nanoseconds = time.tv_nsec + (int64_t)(seconds * 1e9);
    return (struct timespec){time.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
}

static bool wait_for_place(qd_work_slots *gate)
{
    qd_work_slot_waiter waiter = {0};
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&waiter.wake, &attributes);
    pthread_condattr_destroy(&attributes);

    const struct timespec deadline = time_after(gate->patience);
    TAILQ_INSERT_TAIL(&gate->queue, &waiter, link);
    gate->waiting++;
    while (!waiter.has_place && !gate->is_closed && pthread_cond_timedwait(&waiter.wake, &gate->lock, &deadline) == 0)
        continue;
    gate->waiting--;
    if (!waiter.has_place)
        TAILQ_REMOVE(&gate->queue, &waiter, link);
    pthread_cond_destroy(&waiter.wake);
    return waiter.has_place;
}

qd_status qd_work_slots_take(qd_work_slots *gate, bool *has_waited, qd_error *err)
{
    pthread_mutex_lock(&gate->lock);
    bool has_place = gate->running < gate->places;
    *has_waited = !has_place;
    if (has_place)
        gate->running++;
    else
        has_place = wait_for_place(gate);
    const bool is_closed = gate->is_closed;
    pthread_mutex_unlock(&gate->lock);

    if (has_place)
        return QD_OK;
    if (is_closed)
        return qd_fail(err, QD_UNAVAILABLE, NULL, "the daemon is stopping; retry shortly");
    return qd_fail(err, QD_BUSY, NULL,
                   "other calls kept the daemon busy for %g seconds; retry shortly, or raise --queue-timeout",
                   gate->patience);
}

void qd_work_slots_release(qd_work_slots *gate)
{
    pthread_mutex_lock(&gate->lock);
    qd_work_slot_waiter *first = TAILQ_FIRST(&gate->queue);
    if (first) {
        /* The place is handed over, so a newcomer cannot slip in ahead. */
        TAILQ_REMOVE(&gate->queue, first, link);
        first->has_place = true;
        pthread_cond_signal(&first->wake);
    } else {
        gate->running--;
    }
    pthread_mutex_unlock(&gate->lock);
}

void qd_work_slots_close(qd_work_slots *gate)
{
    pthread_mutex_lock(&gate->lock);
    gate->is_closed = true;
    for (qd_work_slot_waiter *waiter = TAILQ_FIRST(&gate->queue); waiter; waiter = TAILQ_NEXT(waiter, link))
        pthread_cond_signal(&waiter->wake);
    pthread_mutex_unlock(&gate->lock);
}
