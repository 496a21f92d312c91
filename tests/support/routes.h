/* What the tests infer from a route's declaration. */
#ifndef QD_TESTS_SUPPORT_ROUTES_H
#define QD_TESTS_SUPPORT_ROUTES_H

#include <string.h>

#include "api/route.h"

static inline bool test_has_field(const qd_field *fields, const char *name)
{
    for (const qd_field *field = fields; field && (field->name || field->fields); field++) {
        if (field->fields ? test_has_field(field->fields, name) : strcmp(field->name, name) == 0)
            return true;
    }
    return false;
}

/* A route that answers with tensors only computes, unless it takes `observe`. An export only reads, even when it is
 * sent a config.json. Any other route but a GET writes. */
static inline bool test_route_may_write(const qd_route *route)
{
    if (strcmp(route->path, "/sessions/{session}/export") == 0)
        return false;
    return route->methods != QD_GET && (!(route->flags & QD_ROUTE_TENSORS) || test_has_field(route->fields, "observe"));
}

#endif
