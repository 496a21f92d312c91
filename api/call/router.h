/* Matches raw request targets against the route table. */
#ifndef QD_API_CALL_ROUTER_H
#define QD_API_CALL_ROUTER_H

#include "api/route.h"

enum { QD_ALLOW_SIZE = 32 };

/* Fails with the reason why qd_route_find found no route. With QD_WRONG_METHOD it also writes the methods that the path
 * does take to `allow`. */
qd_status qd_route_explain_miss(const qd_route *const *routes, const char *method, const char *target,
                                char allow[QD_ALLOW_SIZE], qd_error *err);

/* Decodes the segments of `target` that stand for the `{field}`s in the path of `route`, which `target` must match. */
qd_status qd_route_read_path(qd_arena *arena, const qd_route *route, const char *target, qd_entries *out,
                             qd_error *err);

#endif
