/* Makes a long call visit its session, so that the session cannot expire under it. A visit costs a read of the store,
 * which a short call is spared.
 *
 * PostgreSQL can keep that read waiting for many seconds, so there it runs on a thread of its own. The call meanwhile
 * takes in its body and queues for a work slot, where it can still time out, or be dropped if its client leaves. */
#include <pthread.h>
#include <string.h>

#include "api/call/exchange.h"

struct qd_visit_start {
    qd_store *store;
    const char *session;
    pthread_t thread;
    bool has_thread; /* While this is set, the members below belong to that thread. */
    qd_visit *visit;
    qd_error error;
};

static const char *named_session(const qd_binder *binder)
{
    for (size_t i = 0; i < binder->count; i++) {
        const qd_text_arg *arg = binder->bindings[i].arg;
        if (binder->bindings[i].field->type == QD_FIELD_SESSION && arg->given)
            return arg->value;
    }
    return NULL;
}

static void *begin_visit(void *state)
{
    qd_visit_start *start = state;
    start->error.status = qd_store_begin_visit(start->store, start->session, &start->visit, &start->error);
    return NULL;
}

static void join(qd_visit_start *start)
{
    if (start->has_thread)
        pthread_join(start->thread, NULL);
    start->has_thread = false;
}

static void end_visit(void *state)
{
    qd_visit_start *start = state;
    join(start);
    if (start->visit)
        qd_store_end_visit(start->visit);
}

/* With `in_background` false, the store has been read by the time this returns. */
static qd_status start_visit(qd_exchange *exchange, bool in_background, qd_error *err)
{
    const char *session = exchange->is_long && !exchange->visit_start ? named_session(&exchange->binder) : NULL;
    if (!session)
        return QD_OK;
    qd_arena *arena = exchange->call.context.arena;
    qd_visit_start *start = QD_TRY_NEW(qd_arena_zeroed(arena, 1, sizeof *start, err));
    start->store = exchange->call.service->store;
    start->session = session;
    QD_TRY(qd_arena_defer(arena, end_visit, start, err));
    exchange->visit_start = start;
    start->has_thread = in_background && strcmp(qd_store_kind(start->store), "postgresql") == 0 &&
                        pthread_create(&start->thread, NULL, begin_visit, start) == 0;
    if (!start->has_thread)
        begin_visit(start);
    return QD_OK;
}

qd_status qd_start_visit_if_long(qd_exchange *exchange, qd_error *err)
{
    return start_visit(exchange, true, err);
}

qd_status qd_visit_if_long(qd_exchange *exchange, qd_error *err)
{
    QD_TRY(start_visit(exchange, false, err));
    qd_visit_start *start = exchange->visit_start;
    if (!start)
        return QD_OK;
    join(start);
    exchange->visit = start->visit;
    if (start->error.status != QD_OK)
        *err = start->error;
    return start->error.status;
}
