/* Matches raw request targets against the route table. */
#ifndef QD_API_CALL_ROUTER_H
#define QD_API_CALL_ROUTER_H

#include "api/route.h"

enum { QD_ALLOW_SIZE = 32 };

/* Says why qd_route_find found nothing. For QD_WRONG_METHOD, `allow` gets the methods that the path has. */
qd_status qd_route_explain_miss(const qd_route *const *routes, const char *method, const char *target,
                                char allow[QD_ALLOW_SIZE], qd_error *err);

/* The decoded values that `target` has for the `{field}`s of the route that it matched. */
qd_status qd_route_read_path(qd_arena *arena, const qd_route *route, const char *target, qd_entries *out,
                             qd_error *err);

#endif
