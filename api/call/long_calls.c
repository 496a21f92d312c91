#include "api/call/long_calls.h"

#include <stdlib.h>
#include <string.h>

#include "api/call/rights.h"
#include "api/clock.h"

struct qd_long_calls {
    pthread_mutex_t lock;
    TAILQ_HEAD(, qd_long_call) list;
};

qd_long_calls *qd_long_calls_new(qd_error *err)
{
    qd_long_calls *calls = malloc(sizeof *calls);
    if (!calls) {
        qd_set_error(err, QD_NO_MEMORY, NULL, "there is no memory for the list of calls");
        return NULL;
    }
    *calls = (qd_long_calls){.lock = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&calls->list);
    return calls;
}

static qd_status check_wanted(const qd_long_call *running, qd_error *err)
{
    const qd_host *host = &running->call->service->host;
    return host->check_wanted ? host->check_wanted(host->state, true, err) : QD_OK;
}

static bool advance(void *state, double operations)
{
    qd_long_call *running = state;
    qd_error unused;
    running->done += (uint64_t)operations;
    if (check_wanted(running, &unused) != QD_OK)
        running->is_stopped = true;
    return !running->is_stopped;
}

void qd_long_call_begin(qd_long_call *running)
{
    qd_long_calls *calls = running->call->service->long_calls;
    running->monitor = (qd_monitor){advance, running};
    running->started_ms = qd_steady_ms();
    pthread_mutex_lock(&calls->lock);
    TAILQ_INSERT_TAIL(&calls->list, running, link);
    pthread_mutex_unlock(&calls->lock);
}

qd_status qd_long_call_end(qd_long_call *running, qd_status status, qd_error *err)
{
    qd_long_calls *calls = running->call->service->long_calls;
    pthread_mutex_lock(&calls->lock);
    TAILQ_REMOVE(&calls->list, running, link);
    pthread_mutex_unlock(&calls->lock);
    QD_TRY(running->is_stopped ? check_wanted(running, err) : QD_OK);
    return status;
}

/* The text is copied, since the listed call may end before this reply is encoded. */
static qd_status put_copy(qd_arena *arena, qd_value *object, const char *name, const char *text, qd_error *err)
{
    qd_put_text(object, name, QD_TRY_NEW(qd_arena_text(arena, text, strlen(text), err)));
    return QD_OK;
}

static qd_status put_call(qd_arena *arena, qd_value *object, const qd_long_call *running, qd_error *err)
{
    const char *id = running->call->service->host.request_id;
    QD_TRY(put_copy(arena, object, "id", id ? id : "", err));
    QD_TRY(put_copy(arena, object, "session", running->session, err));
    QD_TRY(put_copy(arena, object, "name", running->name, err));
    qd_put_text(object, "stage", running->stage);
    /* `operations` is only an estimate, and `done` can exceed it, as when the moments are factored again with more
     * damping. So the estimate maps to a progress of 0.99, and further work moves that ever more slowly towards 1. */
    const double share = (double)running->done / running->operations;
    qd_put_double(object, "progress", share <= 1 ? 0.99 * share : 1 - 0.01 / share);
    qd_put_double(object, "seconds", (double)(qd_steady_ms() - running->started_ms) / 1000);
    return QD_OK;
}

qd_status qd_put_long_calls(qd_call *call, qd_error *err)
{
    qd_long_calls *calls = call->service->long_calls;
    qd_value *list = qd_put_array(call->reply, "calls");
    QD_HOLD(&calls->lock);
    for (const qd_long_call *each = TAILQ_FIRST(&calls->list); each; each = TAILQ_NEXT(each, link))
        if (qd_call_may_see(call, each->session))
            QD_TRY(put_call(call->context.arena, qd_put_object(list, NULL), each, err));
    return QD_OK;
}
