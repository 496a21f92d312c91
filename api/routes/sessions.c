/* The routes that create, list, read and delete sessions. */
#include <string.h>
#include <time.h>

#include "api/calibration/contribution.h"
#include "api/call/rights.h"
#include "api/routes/routes.h"

/* The four routes share this struct, and each one's table of fields names the members that it uses. */
typedef struct session_args {
    qd_text_arg session; /* It comes first, for qd_handle_write. */
    qd_int_arg ttl_seconds;
    qd_int_arg limit;
    qd_text_arg after;
} session_args;

static const qd_field create_fields[] = {
    {QD_FIELD(session_args, session, SESSION), .help = "The session's id; a random one if absent."},
    {QD_FIELD(session_args, ttl_seconds, INT), .max = QD_MAX_TTL_SECONDS,
     .help = "It expires this long after its last use; 0 for never. By default never, or a day if it has a random id."},
    {0},
};

static const qd_field list_fields[] = {
    {QD_FIELD(session_args, limit, INT), .min = 1, .max = QD_MAX_PAGE, .fallback = "100",
     .help = "The most sessions in this page."},
    {QD_FIELD(session_args, after, TEXT), .verbatim = true, .help = "Start after this id: the previous page's next."},
    {0},
};

static const qd_field one_fields[] = {
    {QD_FIELD(session_args, session, SESSION), .required = true, .help = "The session."},
    {0},
};

/* Adds a time in the form of RFC 3339, or null if `milliseconds` is 0. */
static qd_status put_time(qd_arena *arena, qd_value *object, const char *name, int64_t milliseconds, qd_error *err)
{
    const time_t seconds = (time_t)(milliseconds / 1000);
    struct tm fields;
    char text[32];
    if (milliseconds == 0 || !gmtime_r(&seconds, &fields) || !strftime(text, sizeof text, "%FT%T", &fields)) {
        qd_put_null(object, name);
        return QD_OK;
    }
    qd_put_text(object, name, QD_TRY_NEW(qd_arena_format(arena, err, "%s.%03dZ", text, (int)(milliseconds % 1000))));
    return QD_OK;
}

static qd_status put_session(qd_arena *arena, qd_value *object, const qd_session *session, qd_error *err)
{
    qd_put_text(object, "session", session->id);
    qd_put_int(object, "calibrator_count", session->calibrator_count);
    qd_put_int(object, "weight_count", session->weight_count);
    qd_put_int(object, "stored_bytes", session->stored_bytes);
    qd_put_int(object, "receipt_bytes", session->receipt_bytes);
    qd_put_int(object, "ttl_seconds", session->ttl_seconds);
    QD_TRY(put_time(arena, object, "created_at", session->created_ms, err));
    return put_time(arena, object, "expires_at", session->expires_ms, err);
}

static qd_status answer_with_session(qd_call *call, qd_txn *txn, const char *id, qd_error *err)
{
    qd_session session;
    QD_TRY(qd_store_get_session(txn, id, &session, err));
    return put_session(call->context.arena, call->reply, &session, err);
}

/* Creating a session that exists is no error and keeps its contents, so every worker of a job may make this call. */
static qd_status create_session(qd_call *call, qd_txn *txn, const qd_session *session, void *state, qd_error *err)
{
    (void)state;
    const qd_int_arg *ttl = &((const session_args *)call->args)->ttl_seconds;
    if (ttl->given && ttl->value != session->ttl_seconds)
        QD_TRY(qd_store_set_session_ttl(txn, session->id, ttl->value, err));
    QD_TRY(answer_with_session(call, txn, session->id, err));
    qd_put_bool(call->reply, "created", session->is_new);
    return QD_OK;
}

static qd_status handle_create(qd_call *call, const void *untyped, qd_error *err)
{
    const session_args *args = untyped;
    qd_write write = {QD_WRITE_CREATING, args->session.value, args->ttl_seconds.value, create_session, NULL};
    if (!args->session.given)
        QD_TRY(qd_call_new_session_id(call, &write.session, err));
    if (!args->session.given && !args->ttl_seconds.given)
        write.ttl_seconds = QD_UNNAMED_SESSION_TTL;
    return qd_call_write(call, &write, err);
}

/* Lists as qd_store_list_sessions does, but only the caller's own sessions. The store knows nothing of globs, so its
 * list is read in parts until enough have matched. */
static qd_status list_own_sessions(qd_call *call, qd_txn *txn, const char *after, size_t limit, qd_session **out,
                                   size_t *count, qd_error *err)
{
    enum { PART = 256 };
    qd_arena *arena = call->context.arena;
    if (!qd_call_is_scoped(call))
        return qd_store_list_sessions(txn, arena, after, limit, out, count, err);

    qd_session *own = *out = QD_TRY_NEW(qd_arena_alloc(arena, limit, sizeof *own, err));
    *count = 0;
    for (size_t listed = PART; listed == PART && *count < limit;) {
        QD_SCOPED qd_arena *scratch = QD_TRY_NEW(qd_arena_sibling(arena, err));
        qd_session *part = NULL;
        QD_TRY(qd_store_list_sessions(txn, scratch, after, PART, &part, &listed, err));
        for (size_t i = 0; i < listed && *count < limit; i++) {
            if (!qd_call_may_see(call, part[i].id))
                continue;
            own[*count] = part[i];
            own[(*count)++].id = QD_TRY_NEW(qd_arena_text(arena, part[i].id, strlen(part[i].id), err));
        }
        if (listed > 0)
            after = QD_TRY_NEW(qd_arena_text(arena, part[listed - 1].id, strlen(part[listed - 1].id), err));
    }
    return QD_OK;
}

static qd_status read_page(qd_txn *txn, void *state, qd_error *err)
{
    qd_call *call = state;
    const session_args *args = call->args;
    qd_arena *arena = call->context.arena;
    const size_t limit = (size_t)args->limit.value;
    qd_session *sessions = NULL;
    size_t count = 0;
    /* Asking for one more session than the page takes shows whether another page follows. */
    QD_TRY(list_own_sessions(call, txn, args->after.value, limit + 1, &sessions, &count, err));
    qd_value *page = qd_put_array(call->reply, "sessions");
    for (size_t i = 0; i < qd_min_size(count, limit); i++)
        QD_TRY(put_session(arena, qd_put_object(page, NULL), &sessions[i], err));
    qd_put_text(call->reply, "next", count > limit ? sessions[limit - 1].id : NULL);
    return QD_OK;
}

static qd_status read_session(qd_txn *txn, void *state, qd_error *err)
{
    qd_call *call = state;
    return answer_with_session(call, txn, ((const session_args *)call->args)->session.value, err);
}

static qd_status delete_session(qd_call *call, qd_txn *txn, const qd_session *session, void *state, qd_error *err)
{
    (void)state;
    qd_put_text(call->reply, "session", session->id);
    qd_put_bool(call->reply, "deleted", true);
    return qd_store_delete_session(txn, session->id, err);
}

const qd_route qd_session_routes[] = {
    {
        .methods = QD_POST,
        .path = "/sessions",
        .access = QD_WRITES_SESSION,
        .summary = "Make a session, or set the time to live of one that exists.",
        .fields = create_fields,
        .args_size = sizeof(session_args),
        .handle = handle_create,
    },
    {
        .methods = QD_GET,
        .path = "/sessions",
        .access = QD_LISTS_SESSIONS,
        .summary = "List sessions in pages, by id.",
        .fields = list_fields,
        .args_size = sizeof(session_args),
        .handle = qd_handle_read,
        .variant = &(const qd_store_work){read_page},
    },
    {
        .methods = QD_GET,
        .path = "/sessions/{session}",
        .access = QD_READS_SESSION,
        .summary = "Read what a session holds and when it expires. This does not count as a use.",
        .fields = one_fields,
        .args_size = sizeof(session_args),
        .handle = qd_handle_read,
        .variant = &(const qd_store_work){read_session},
    },
    {
        .methods = QD_DELETE,
        .path = "/sessions/{session}",
        .access = QD_WRITES_SESSION,
        .summary = "Delete a session, with its calibrators and weights.",
        .fields = one_fields,
        .args_size = sizeof(session_args),
        .handle = qd_handle_write,
        .variant = &(const qd_write){.kind = QD_WRITE_REMOVING, .work = delete_session},
    },
    {0},
};
