#include "api/call/rights.h"

#include <fnmatch.h>
#include <string.h>

bool qd_call_is_scoped(const qd_call *call)
{
    return call->service->rights && call->service->rights->scope[0] != '\0';
}

bool qd_call_may_see(const qd_call *call, const char *session)
{
    if (!qd_call_is_scoped(call))
        return true;
    char globs[QD_MAX_SCOPE_BYTES + 1];
    memcpy(globs, call->service->rights->scope, strlen(call->service->rights->scope) + 1);
    for (char *rest = globs; rest;)
        if (fnmatch(strsep(&rest, ","), session, 0) == 0)
            return true;
    return false;
}

static bool is_observing(const qd_binder *binder)
{
    for (size_t i = 0; i < binder->count; i++)
        if (strcmp(binder->bindings[i].field->name, "observe") == 0)
            return ((const qd_bool_arg *)binder->bindings[i].arg)->value;
    return false;
}

static qd_status check_writing(const qd_route *route, const qd_binder *binder, qd_error *err)
{
    if (route->access == QD_WRITES_SESSION)
        return qd_fail(err, QD_FORBIDDEN, NULL,
                       "this token may only read, and this call changes a session; use a token without access=read");
    if (route->access == QD_WRITES_IF_OBSERVING && is_observing(binder))
        return qd_fail(err, QD_FORBIDDEN, "observe",
                       "changes a calibrator, and this token may only read; leave it out, or use a token without "
                       "access=read");
    return QD_OK;
}

static qd_status check_scope(const qd_call *call, const qd_binder *binder, bool has_all_args, qd_error *err)
{
    const char *scope = call->service->rights->scope;
    if (call->route->access == QD_READS_DAEMON)
        return qd_fail(err, QD_FORBIDDEN, NULL,
                       "%s tells of all sessions, and this token is limited to some; use a token without sessions=",
                       call->route->path);

    bool names_session = false;
    for (size_t i = 0; i < binder->count; i++) {
        const qd_text_arg *session = binder->bindings[i].arg;
        if (binder->bindings[i].field->type != QD_FIELD_SESSION || !session->given)
            continue;
        if (!qd_call_may_see(call, session->value))
            return qd_fail(err, QD_FORBIDDEN, "session",
                           "is not one of this token's; use another token, or a session that matches %.200s", scope);
        names_session = true;
    }
    /* A write that names no session makes one with a random id, which this caller could not use afterwards. */
    if (has_all_args && !names_session && call->route->access == QD_WRITES_SESSION)
        return qd_fail(err, QD_FORBIDDEN, "session",
                       "is missing, and this token may not make one with a random id; give one that matches %.200s",
                       scope);
    return QD_OK;
}

qd_status qd_check_rights(const qd_call *call, const qd_binder *binder, bool has_all_args, qd_error *err)
{
    const qd_rights *rights = call->service->rights;
    if (!rights || (!rights->is_read_only && !qd_call_is_scoped(call)))
        return QD_OK;
    if (call->route->access == QD_ACCESS_UNDECLARED)
        return qd_fail(err, QD_INTERNAL, NULL, "%s does not declare what it reads and writes", call->route->path);
    if (rights->is_read_only)
        QD_TRY(check_writing(call->route, binder, err));
    return qd_call_is_scoped(call) ? check_scope(call, binder, has_all_args, err) : QD_OK;
}
