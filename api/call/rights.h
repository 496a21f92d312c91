/* What a caller may do, and the one check that compares it with what a route declares. */
#ifndef QD_API_CALL_RIGHTS_H
#define QD_API_CALL_RIGHTS_H

#include "api/params/bind.h"
#include "api/route.h"

enum { QD_MAX_SCOPE_BYTES = 2000 };

/* A zeroed struct allows everything. It holds no pointer, so a call's copy outlasts a reload of the tokens. */
struct qd_rights {
    bool is_read_only;
    char scope[QD_MAX_SCOPE_BYTES + 1]; /* The globs of the caller's sessions, with commas between; empty for all. */
};

bool qd_call_is_scoped(const qd_call *call);
bool qd_call_may_see(const qd_call *call, const char *session);

/* Fails with QD_FORBIDDEN if the arguments in `binder` ask for more than the caller may do. The store is never asked,
 * so a refusal does not tell whether a session exists. Until `has_all_args`, an absent session may still come in the
 * body. */
qd_status qd_check_rights(const qd_call *call, const qd_binder *binder, bool has_all_args, qd_error *err);

#endif
