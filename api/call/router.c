#include "api/call/router.h"

#include <stdio.h>
#include <string.h>

#include "api/formats/url.h"
#include "api/params/suggest.h"

enum { MAX_PATH_FIELDS = 2 };

static const struct {
    const char *name;
    qd_method bit;
} methods[] = {{"GET", QD_GET}, {"HEAD", QD_GET}, {"POST", QD_POST}, {"PUT", QD_PUT}, {"DELETE", QD_DELETE}};

typedef struct path_match {
    size_t count;
    qd_bytes names[MAX_PATH_FIELDS];
    qd_bytes segments[MAX_PATH_FIELDS];
} path_match;

static unsigned method_bit(const char *name)
{
    for (size_t i = 0; i < QD_COUNT(methods); i++) {
        if (strcmp(methods[i].name, name) == 0)
            return methods[i].bit;
    }
    return 0;
}

/* The path is matched before it is decoded, because a %2F inside a name must not be taken for a slash between
 * segments. */
static bool match_path(const char *pattern, const char *target, path_match *match)
{
    match->count = 0;
    while (*pattern) {
        if (*pattern != '{') {
            if (*pattern++ != *target++)
                return false;
            continue;
        }
        const size_t name_length = strcspn(pattern + 1, "}");
        const size_t segment_length = strcspn(target, "/?");
        if (segment_length == 0 || match->count == MAX_PATH_FIELDS)
            return false;
        match->names[match->count] = (qd_bytes){(const uint8_t *)pattern + 1, name_length};
        match->segments[match->count++] = (qd_bytes){(const uint8_t *)target, segment_length};
        pattern += name_length + 2;
        target += segment_length;
    }
    return *target == '\0' || *target == '?';
}

bool qd_route_next(qd_route_cursor *cursor)
{
    cursor->route = cursor->route ? cursor->route + 1 : *cursor->lists;
    while (cursor->route && !cursor->route->path)
        cursor->route = *++cursor->lists;
    return cursor->route != NULL;
}

const qd_route *qd_route_find(const qd_route *const *routes, const char *method, const char *target)
{
    const unsigned bit = method_bit(method);
    path_match match;
    for (qd_route_cursor cursor = {.lists = routes}; qd_route_next(&cursor);) {
        if ((cursor.route->methods & bit) && match_path(cursor.route->path, target, &match))
            return cursor.route;
    }
    return NULL;
}

const char *qd_route_path(const qd_route *route)
{
    return route->path;
}

bool qd_route_is_open(const qd_route *route)
{
    return (route->flags & QD_ROUTE_OPEN) != 0;
}

bool qd_route_is_never_shed(const qd_route *route)
{
    return (route->flags & (QD_ROUTE_OPEN | QD_ROUTE_NEVER_SHED)) != 0;
}

static qd_status explain_unknown_path(const qd_route *const *routes, const char *path, qd_error *err)
{
    const size_t length = strlen(path);
    if (length > 1 && path[length - 1] == '/')
        return qd_fail(err, QD_NOT_FOUND, NULL,
                       "there is no route %s; leave out the last /, or write it as %%2F if it ends a name", path);
    const char *name = strstr(path, "/calibrators/");
    name = name ? name : strstr(path, "/weights/");
    if (name && strchr(strchr(name + 1, '/') + 1, '/'))
        return qd_fail(err, QD_NOT_FOUND, NULL, "there is no route %s; write each / inside a name as %%2F", path);

    qd_suggestion suggestion = {.word = path};
    for (qd_route_cursor cursor = {.lists = routes}; qd_route_next(&cursor);)
        qd_suggestion_offer(&suggestion, cursor.route->path);
    return qd_fail(err, QD_NOT_FOUND, NULL, "there is no route %s; the nearest is %s", path, suggestion.nearest);
}

qd_status qd_route_explain_miss(const qd_route *const *routes, const char *method, const char *target,
                                char allow[QD_ALLOW_SIZE], qd_error *err)
{
    char path[256];
    snprintf(path, sizeof path, "%.*s", (int)qd_min_size(strcspn(target, "?"), sizeof path - 1), target);

    size_t length = 0;
    for (size_t i = 0; i < QD_COUNT(methods); i++) {
        if (qd_route_find(routes, methods[i].name, target))
            length +=
                (size_t)snprintf(allow + length, QD_ALLOW_SIZE - length, "%s%s", length ? ", " : "", methods[i].name);
    }
    if (length == 0)
        return explain_unknown_path(routes, path, err);
    return qd_fail(err, QD_WRONG_METHOD, NULL, "%s does not take %.16s; use %s", path, method, allow);
}

qd_status qd_route_read_path(qd_arena *arena, const qd_route *route, const char *target, qd_entries *out, qd_error *err)
{
    path_match match;
    match_path(route->path, target, &match);
    *out = (qd_entries){qd_arena_zeroed(arena, match.count, sizeof *out->items, err), match.count};
    if (!out->items)
        return qd_failure(err);
    for (size_t i = 0; i < match.count; i++) {
        const char *name = qd_arena_text(arena, match.names[i].data, match.names[i].size, err);
        if (!name)
            return qd_failure(err);
        const char *value = NULL;
        QD_TRY(qd_url_read_segment(arena, match.segments[i], name, &value, err));
        out->items[i] =
            (qd_entry){.name = name, .kind = QD_ENTRY_TEXT, .text = {(const uint8_t *)value, strlen(value)}};
    }
    return QD_OK;
}
