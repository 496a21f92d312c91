/* Matches raw request targets against the route table. */
#include <stdio.h>
#include <string.h>

#include "api/call/exchange.h"
#include "api/formats/text/text.h"
#include "api/formats/url.h"
#include "api/params/suggest.h"

static const struct {
    const char *name;
    qd_method bit;
} methods[] = {{"GET", QD_GET}, {"HEAD", QD_GET}, {"POST", QD_POST}, {"PUT", QD_PUT}, {"DELETE", QD_DELETE}};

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
static bool match_path(const char *pattern, const char *target)
{
    for (; *pattern; pattern++) {
        if (*pattern == '{' && !strchr("/?", *target)) {
            pattern = strchr(pattern, '}');
            target += strcspn(target, "/?");
        } else if (*pattern != *target++) {
            return false;
        }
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
    for (qd_route_cursor cursor = {.lists = routes}; qd_route_next(&cursor);) {
        if ((cursor.route->methods & bit) && match_path(cursor.route->path, target))
            return cursor.route;
    }
    return NULL;
}

enum { PATH_SIZE = 256 };

/* Writes `pattern` with each parameter, such as {session}, replaced by the segment of `path` in the same place. A
 * session's id then does not count as a misspelling. */
static void fill_parameters(const char *pattern, const char *path, char *out, size_t size)
{
    out[0] = '\0';
    while (*pattern == '/') {
        const size_t own = 1 + strcspn(pattern + 1, "/"), given = *path ? 1 + strcspn(path + 1, "/") : 0;
        const bool is_filled = pattern[1] == '{' && given > 0;
        const size_t used = strlen(out);
        snprintf(out + used, size - used, "%.*s", (int)(is_filled ? given : own), is_filled ? path : pattern);
        pattern += own;
        path += given;
    }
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
    const char *nearest = NULL;
    char filled[2 * PATH_SIZE];
    for (qd_route_cursor cursor = {.lists = routes}; qd_route_next(&cursor);) {
        fill_parameters(cursor.route->path, path, filled, sizeof filled);
        if (qd_suggestion_offer(&suggestion, filled))
            nearest = cursor.route->path;
    }
    if (!nearest)
        return qd_fail(err, QD_NOT_FOUND, NULL, "there is no route %s; /openapi.json lists them", path);
    return qd_fail(err, QD_NOT_FOUND, NULL, "there is no route %s; the nearest is %s", path, nearest);
}

qd_status qd_route_explain_miss(const qd_route *const *routes, const char *method, const char *target,
                                char allow[QD_ALLOW_SIZE], qd_error *err)
{
    char path[PATH_SIZE];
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

qd_status qd_route_bind_path(qd_binder *binder, const qd_route *route, const char *target, qd_error *err)
{
    qd_arena *arena = binder->context->arena;
    qd_bytes pattern = qd_bytes_of(route->path), path = qd_bytes_between(target, strchrnul(target, '?'));
    while (pattern.size > 0) {
        const qd_bytes field = qd_take_until(&pattern, '/'), segment = qd_take_until(&path, '/');
        if (field.size == 0 || field.data[0] != '{')
            continue;
        qd_entry entry = {.name = QD_TRY_NEW(qd_arena_text(arena, field.data + 1, field.size - 2, err)),
                          .kind = QD_ENTRY_TEXT};
        QD_TRY(qd_url_decode(arena, segment, '+', entry.name, &entry.text, err));
        QD_TRY(qd_bind_entries(binder, &(qd_entries){&entry, 1}, err));
    }
    return QD_OK;
}
