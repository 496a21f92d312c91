#include <signal.h>

#include "server/store/internal.h"

qd_status qd_start_store_thread(qd_store *store, void *(*run)(void *store), pthread_t *out, qd_error *err)
{
    /* The thread inherits the mask, and signals are the business of the process. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int failure = pthread_create(out, NULL, run, store);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure != 0)
        return qd_fail(err, QD_NO_MEMORY, NULL, "the store cannot start a thread: %s", strerror(failure));
    return QD_OK;
}
