#include "server/store/transactions/visits.h"

#include <stdlib.h>
#include <string.h>

enum { URGENT_TTL_SECONDS = 5 };

void qd_add_visit(qd_visits *visits, qd_visit *visit)
{
    QD_HOLD(&visits->mutex);
    LIST_INSERT_HEAD(&visits->list, visit, link);
}

void qd_remove_visit(qd_visits *visits, qd_visit *visit)
{
    QD_HOLD(&visits->mutex);
    LIST_REMOVE(visit, link);
}

static bool matches(const qd_visit *visit, qd_sighting seen)
{
    if (visit->session != 0)
        return visit->session == seen.session;
    /* A session that had expired before the visit began must stay expired, even though its row is still there. */
    return strcmp(visit->name.text, seen.name) == 0 && (seen.expires_ms == 0 || seen.expires_ms > visit->began_ms);
}

bool qd_match_visits(qd_visits *visits, qd_sighting seen)
{
    QD_HOLD(&visits->mutex);
    bool is_visited = false;
    for (qd_visit *visit = LIST_FIRST(&visits->list); visit; visit = LIST_NEXT(visit, link))
        if (matches(visit, seen)) {
            visit->session = seen.session;
            visit->ttl_seconds = seen.ttl_seconds;
            is_visited = true;
        }
    return is_visited;
}

bool qd_copy_visited_names(qd_visits *visits, qd_session_name **out, size_t *count)
{
    QD_HOLD(&visits->mutex);
    *count = 0;
    for (const qd_visit *visit = LIST_FIRST(&visits->list); visit; visit = LIST_NEXT(visit, link))
        ++*count;
    qd_session_name *name = *out = calloc(*count + 1, sizeof **out);
    for (const qd_visit *visit = LIST_FIRST(&visits->list); name && visit; visit = LIST_NEXT(visit, link))
        *name++ = visit->name;
    return *out != NULL;
}

bool qd_is_urgent_visit(const qd_visit *visit)
{
    const int64_t ttl_seconds = visit->ttl_seconds;
    return ttl_seconds > 0 && ttl_seconds <= URGENT_TTL_SECONDS;
}

bool qd_has_urgent_visit(qd_visits *visits)
{
    QD_HOLD(&visits->mutex);
    for (const qd_visit *visit = LIST_FIRST(&visits->list); visit; visit = LIST_NEXT(visit, link))
        if (qd_is_urgent_visit(visit))
            return true;
    return false;
}
