/* Lets the caller of a long computation follow it, and stop it. */
#ifndef QD_CORE_SOLVER_MONITOR_H
#define QD_CORE_SOLVER_MONITOR_H

#include "core/common.h"

typedef struct qd_monitor {
    /* Is called several times a second, from any thread, with the floating-point operations to add to the work done so
     * far. It returns whether to go on. Once it has returned false it must always do so, and the computation soon fails
     * with QD_BUSY. */
    bool (*advance)(void *state, double operations);
    void *state;
} qd_monitor;

/* Whether to go on. `monitor` may be NULL. */
static inline bool qd_advance(const qd_monitor *monitor, double operations)
{
    return !monitor || monitor->advance(monitor->state, operations);
}

static inline qd_status qd_check_not_stopped(const qd_monitor *monitor, qd_error *err)
{
    return qd_advance(monitor, 0) ? QD_OK : qd_fail(err, QD_BUSY, NULL, "the work was stopped");
}

#endif
