/* Read-write locks on calibrators, within one process and outside the store.
 *
 * Most calls that write a calibrator hold its lock shared, so that the store can still commit several of them together.
 * A call holds it exclusively to add to the calibrator's moments, or to prepare an update again after another writer
 * has made its first try out of date. Both are slow. Under the lock they delay only the calibrator's other writers,
 * whereas inside a transaction they could delay every session. The store's transactions keep the data correct with or
 * without these locks. */
#ifndef QD_API_CALIBRATION_CALIBRATOR_LOCKS_H
#define QD_API_CALIBRATION_CALIBRATOR_LOCKS_H

#include <pthread.h>
#include <sys/queue.h>

#include "api/api.h"

qd_calibrator_locks *qd_calibrator_locks_new(qd_error *err); /* Returns NULL on failure. Release it with free. */

/* One call's request for a lock. The caller sets the first four members, and keeps the struct until it unlocks. */
typedef struct qd_calibrator_lock {
    const char *session;
    const char *const *names;
    size_t name_count; /* 0 stands for all of the session's calibrators. */
    bool is_exclusive;
    pthread_cond_t *granted; /* Set while the call waits. */
    TAILQ_ENTRY(qd_calibrator_lock) link;
} qd_calibrator_lock;

/* Waits for the conflicting requests that came earlier, and never for a later one, so no call starves. */
void qd_lock_calibrator(qd_calibrator_locks *locks, qd_calibrator_lock *lock);
void qd_unlock_calibrator(qd_calibrator_locks *locks, qd_calibrator_lock *lock);

#endif
