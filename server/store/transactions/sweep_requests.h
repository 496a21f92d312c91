/* How other threads ask the sweeper for a sweep and wait for it. The requests are a pair of counters, so the layers
 * below the sweeper need not call it. */
#ifndef QD_SERVER_STORE_TRANSACTIONS_SWEEP_REQUESTS_H
#define QD_SERVER_STORE_TRANSACTIONS_SWEEP_REQUESTS_H

#include <pthread.h>

#include "core/common.h"

typedef struct qd_sweep_requests {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    uint64_t requested, completed; /* How many requests have been made, and how many of those a sweep has served. */
    _Atomic bool is_stopping;
} qd_sweep_requests;

void qd_request_sweep(qd_sweep_requests *requests);

/* Waits until every request made before this call has been served, or until `is_enough(state)`, which is asked after
 * each step of a sweep and may be NULL. Returns false if `timeout_ms` passes first. */
bool qd_await_sweep(qd_sweep_requests *requests, int64_t timeout_ms, bool (*is_enough)(const void *state),
                    const void *state);

/* The sweeper calls this after each step. */
void qd_announce_step(qd_sweep_requests *requests);

/* The sweeper calls this after each sweep. It marks the first `*served` requests as served, sleeps until the next sweep
 * is due, and sets `*served` to the number that sweep will serve. Returns false once qd_stop_sweeps has been called.
 * `is_urgent` shortens the sleep. */
bool qd_await_next_sweep(qd_sweep_requests *requests, bool is_urgent, uint64_t *served);

void qd_stop_sweeps(qd_sweep_requests *requests);

#endif
