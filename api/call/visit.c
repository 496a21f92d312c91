/* Makes a long call visit its session, so that the session cannot expire under it. A visit costs a read of the store,
 * which a short call is spared. */
#include "api/call/exchange.h"

static const char *named_session(const qd_binder *binder)
{
    for (size_t i = 0; i < binder->count; i++) {
        const qd_text_arg *arg = binder->bindings[i].arg;
        if (binder->bindings[i].field->type == QD_FIELD_SESSION && arg->given)
            return arg->value;
    }
    return NULL;
}

static void end_visit(void *visit)
{
    qd_store_end_visit(visit);
}

qd_status qd_visit_if_long(qd_exchange *exchange, qd_error *err)
{
    const char *session = exchange->is_long && !exchange->visit ? named_session(&exchange->binder) : NULL;
    if (!session)
        return QD_OK;
    qd_visit *visit = NULL;
    QD_TRY(qd_store_begin_visit(exchange->call.service->store, session, &visit, err));
    QD_TRY(qd_arena_defer(exchange->call.context.arena, end_visit, visit, err));
    exchange->visit = visit;
    return QD_OK;
}
