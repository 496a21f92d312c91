/* The clocks for timeouts, for durations and for expiry. */
#ifndef QD_API_CLOCK_H
#define QD_API_CLOCK_H

#include <stdint.h>
#include <time.h>

static inline int64_t qd_clock_us(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static inline int64_t qd_steady_ms(void)
{
    return qd_clock_us(CLOCK_MONOTONIC) / 1000;
}

/* Returns seconds on a monotonic clock. The result is always above 0, so 0 can stand for "no time". */
static inline double qd_seconds(void)
{
    return 1 + (double)qd_clock_us(CLOCK_MONOTONIC) * 1e-6;
}

/* The time `ms` from now, in the form that pthread_cond_clockwait takes for CLOCK_MONOTONIC. */
static inline struct timespec qd_deadline_after(int64_t ms)
{
    const int64_t us = qd_clock_us(CLOCK_MONOTONIC) + ms * 1000;
    return (struct timespec){.tv_sec = us / 1000000, .tv_nsec = us % 1000000 * 1000};
}

#endif
