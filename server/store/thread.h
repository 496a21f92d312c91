/* Starts the store's background threads. */
#ifndef QD_SERVER_STORE_THREAD_H
#define QD_SERVER_STORE_THREAD_H

#include <pthread.h>
#include <signal.h>
#include <string.h>

#include "core/common.h"

static inline qd_status qd_start_store_thread(void *(*run)(void *state), void *state, pthread_t *out, qd_error *err)
{
    /* A new thread inherits the signal mask. With all signals blocked, it never takes one meant for the main thread. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int failure = pthread_create(out, NULL, run, state);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure != 0)
        return qd_fail(err, QD_NO_MEMORY, NULL, "the store cannot start a thread: %s", strerror(failure));
    return QD_OK;
}

#endif
