#include "server/store/transactions/sweep_requests.h"

#include "api/clock.h"

enum {
    LONGEST_PAUSE_MS = 1000, /* The sweeper runs this often even if nobody asks. */
    URGENT_PAUSE_MS = 200,   /* Several of these fit in the shortest time to live, which is a second. */
    SHORTEST_PAUSE_MS = 20,  /* This pause between sweeps lets a stream of small deletes be swept in batches. */
};

void qd_request_sweep(qd_sweep_requests *requests)
{
    QD_HOLD(&requests->mutex);
    if (requests->requested++ == requests->completed)
        pthread_cond_broadcast(&requests->changed);
}

bool qd_await_sweep(qd_sweep_requests *requests, int64_t timeout_ms, bool (*is_enough)(const void *state),
                    const void *state)
{
    const struct timespec deadline = qd_deadline_after(timeout_ms);
    QD_HOLD(&requests->mutex);
    const uint64_t request = requests->requested;
    for (int waited = 0; requests->completed < request && !(is_enough && is_enough(state));) {
        if (waited != 0)
            return false;
        waited = pthread_cond_clockwait(&requests->changed, &requests->mutex, CLOCK_MONOTONIC, &deadline);
    }
    return true;
}

void qd_announce_step(qd_sweep_requests *requests)
{
    QD_HOLD(&requests->mutex);
    pthread_cond_broadcast(&requests->changed);
}

bool qd_await_next_sweep(qd_sweep_requests *requests, bool is_urgent, uint64_t *served)
{
    const struct timespec earliest = qd_deadline_after(SHORTEST_PAUSE_MS);
    const struct timespec latest = qd_deadline_after(is_urgent ? URGENT_PAUSE_MS : LONGEST_PAUSE_MS);
    QD_HOLD(&requests->mutex);
    requests->completed = *served;
    pthread_cond_broadcast(&requests->changed);
    for (int waited = 0; waited == 0 && !requests->is_stopping;)
        waited = pthread_cond_clockwait(&requests->changed, &requests->mutex, CLOCK_MONOTONIC,
                                        requests->requested > requests->completed ? &earliest : &latest);
    *served = requests->requested;
    return !requests->is_stopping;
}

void qd_stop_sweeps(qd_sweep_requests *requests)
{
    QD_HOLD(&requests->mutex);
    requests->is_stopping = true;
    pthread_cond_broadcast(&requests->changed);
}
