#include "server/store/tables/visited_sessions.h"

#include <stdio.h>

#include "server/store/queues/dispatch.h"
#include "server/store/tables/sessions.h"

static qd_status find_visited(qd_txn *txn, void *state, qd_error *err)
{
    qd_visit *visit = state;
    visit->began_ms = txn->now_ms;
    visit->began_local_ms = qd_local_time_ms(txn->context);
    const qd_status status = qd_store_use_session(txn, visit->name.text, err);
    if (status != QD_OK)
        return status == QD_NOT_FOUND ? QD_OK : status;
    visit->session = txn->session.id;
    visit->ttl_seconds = txn->session.ttl_seconds;
    return QD_OK;
}

qd_status qd_store_begin_visit(qd_store *store, const char *session, qd_visit **out, qd_error *err)
{
    qd_visit *visit = calloc(1, sizeof *visit);
    if (!visit)
        return qd_store_out_of_memory(err);
    visit->store = store;
    snprintf(visit->name.text, sizeof visit->name.text, "%s", session);
    const qd_status status = qd_store_read(store, find_visited, visit, err);
    if (status != QD_OK) {
        free(visit);
        return status;
    }
    qd_add_visit(&store->context.visits, visit);
    *out = visit;
    return QD_OK;
}

void qd_store_end_visit(qd_visit *visit)
{
    qd_txn_context *context = &visit->store->context;
    /* The use is noted before the visit is removed, so that the session cannot expire in between. */
    const int64_t now_ms = visit->began_ms + qd_local_time_ms(context) - visit->began_local_ms;
    if (visit->ttl_seconds > 0)
        qd_note_use(&context->uses, (qd_use){visit->session, now_ms});
    if (qd_is_urgent_visit(visit))
        qd_request_sweep(&context->sweeps);
    qd_remove_visit(&context->visits, visit);
    free(visit);
}

qd_status qd_store_check_visit(qd_txn *txn, const qd_visit *visit, qd_error *err)
{
    const qd_status status = qd_enter_session(txn, visit->name.text, true, err);
    if (status != QD_OK && status != QD_NOT_FOUND)
        return status;
    const int64_t visited = visit->session;
    if (visited == 0 || visited == txn->session.id)
        return QD_OK;
    return qd_fail(err, QD_NOT_FOUND, "session",
                   "'%s' was deleted while this call ran, so the call stored nothing; make the session again, and send "
                   "all that it should hold",
                   visit->name.text);
}

typedef struct name_list {
    qd_session_name *items;
    size_t count;
} name_list;

static qd_status use_each(qd_txn *txn, void *state, qd_error *err)
{
    const name_list *names = state;
    for (size_t i = 0; i < names->count; i++) {
        const qd_status status = qd_enter_session(txn, names->items[i].text, false, err);
        if (status != QD_OK && status != QD_NOT_FOUND)
            return status;
        if (status == QD_OK && qd_is_session_visited(txn) && txn->session.ttl_seconds > 0)
            qd_note_use(&txn->context->uses, (qd_use){txn->session.id, txn->now_ms});
    }
    return QD_OK;
}

qd_status qd_use_visited_sessions(qd_store *store, qd_error *err)
{
    name_list names;
    if (!qd_copy_visited_names(&store->context.visits, &names.items, &names.count))
        return qd_store_out_of_memory(err);
    const qd_status status =
        names.count > 0 ? qd_run_in_background(store, QD_ACCESS_READ, use_each, &names, err) : QD_OK;
    free(names.items);
    return status;
}
