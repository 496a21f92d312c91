#include "api/calibration/calibrator_locks.h"

#include <stdlib.h>
#include <string.h>

struct qd_calibrator_locks {
    pthread_mutex_t mutex;
    TAILQ_HEAD(, qd_calibrator_lock) requests; /* Both the granted and the waiting ones, in order of arrival. */
};

qd_calibrator_locks *qd_calibrator_locks_new(qd_error *err)
{
    qd_calibrator_locks *locks = malloc(sizeof *locks);
    if (!locks) {
        qd_set_error(err, QD_NO_MEMORY, NULL, "the system gave no memory to start with");
        return NULL;
    }
    *locks = (qd_calibrator_locks){.mutex = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&locks->requests);
    return locks;
}

static bool share_a_name(const qd_calibrator_lock *a, const qd_calibrator_lock *b)
{
    for (size_t i = 0; i < a->name_count; i++)
        for (size_t k = 0; k < b->name_count; k++)
            if (strcmp(a->names[i], b->names[k]) == 0)
                return true;
    return a->name_count == 0 || b->name_count == 0;
}

static bool must_wait(const qd_calibrator_locks *locks, const qd_calibrator_lock *lock)
{
    for (const qd_calibrator_lock *earlier = TAILQ_FIRST(&locks->requests); earlier != lock;
         earlier = TAILQ_NEXT(earlier, link)) {
        if ((earlier->is_exclusive || lock->is_exclusive) && strcmp(earlier->session, lock->session) == 0 &&
            share_a_name(earlier, lock))
            return true;
    }
    return false;
}

void qd_lock_calibrator(qd_calibrator_locks *locks, qd_calibrator_lock *lock)
{
    pthread_mutex_lock(&locks->mutex);
    TAILQ_INSERT_TAIL(&locks->requests, lock, link);
    pthread_cond_t granted = PTHREAD_COND_INITIALIZER;
    lock->granted = &granted;
    while (must_wait(locks, lock))
        pthread_cond_wait(&granted, &locks->mutex);
    lock->granted = NULL;
    pthread_mutex_unlock(&locks->mutex);
    pthread_cond_destroy(&granted);
}

void qd_unlock_calibrator(qd_calibrator_locks *locks, qd_calibrator_lock *lock)
{
    QD_HOLD(&locks->mutex);
    TAILQ_REMOVE(&locks->requests, lock, link);
    for (qd_calibrator_lock *other = TAILQ_FIRST(&locks->requests); other; other = TAILQ_NEXT(other, link)) {
        if (other->granted && !must_wait(locks, other))
            pthread_cond_signal(other->granted);
    }
}
