/* Prints the route table as JSON, for generate.py. */
#include <jansson.h>
#include <stdio.h>

#include "api/call/exchange.h"
#include "api/routes/routes.h"

static const char *const type_names[] = {
    [QD_FIELD_BOOL] = "bool",       [QD_FIELD_INT] = "int",          [QD_FIELD_CHOICE] = "choice",
    [QD_FIELD_FLOAT] = "number",    [QD_FIELD_DOUBLE] = "number",    [QD_FIELD_TEXT] = "text",
    [QD_FIELD_SESSION] = "session", [QD_FIELD_NAME] = "name",        [QD_FIELD_INTS] = "ints",
    [QD_FIELD_TEXTS] = "texts",     [QD_FIELD_TENSOR] = "tensor",    [QD_FIELD_FLOATS] = "tensor",
    [QD_FIELD_CODES] = "tensor",    [QD_FIELD_FLOATS_LIST] = "list", [QD_FIELD_CODES_LIST] = "list",
    [QD_FIELD_NAMED] = "named",     [QD_FIELD_IGNORED] = "ignored",
};

static const char *const access_names[] = {
    [QD_READS_NOTHING] = "none",   [QD_READS_SESSION] = "read",
    [QD_WRITES_SESSION] = "write", [QD_WRITES_IF_OBSERVING] = "write_if_observing",
    [QD_LISTS_SESSIONS] = "list",  [QD_READS_DAEMON] = "daemon",
};

static void describe_fields(const qd_field *fields, json_t *out)
{
    for (const qd_field *field = fields; field && (field->name || field->fields); field++) {
        if (field->type == QD_FIELD_GROUP) {
            describe_fields(field->fields, out);
            continue;
        }
        json_t *choices = json_array();
        for (size_t i = 0; field->choices && field->choices[i]; i++)
            json_array_append_new(choices, json_string(field->choices[i]));
        json_array_append_new(out, json_pack("{ss ss sb sb ss? sI sI so ss}", "name", field->name, "type",
                                             type_names[field->type], "required", field->required, "main", field->main,
                                             "fallback", field->fallback, "min", (json_int_t)field->min, "max",
                                             (json_int_t)field->max, "choices", choices, "help", field->help));
    }
}

static json_t *describe_route(const qd_route *route)
{
    static const char *const method_names[] = {"get", "post", "put", "delete"};
    json_t *methods = json_array();
    for (size_t i = 0; i < QD_COUNT(method_names); i++) {
        if (route->methods & (1U << i))
            json_array_append_new(methods, json_string(method_names[i]));
    }
    json_t *fields = json_array();
    describe_fields(route->fields, fields);
    if (route->flags & QD_ROUTE_TENSORS)
        describe_fields(qd_common_fields, fields);
    return json_pack("{ss so ss so ss sb sb sb sb}", "path", route->path, "methods", methods, "summary", route->summary,
                     "fields", fields, "access", access_names[route->access], "open",
                     (route->flags & QD_ROUTE_OPEN) != 0, "answers_tensors", (route->flags & QD_ROUTE_TENSORS) != 0,
                     "reads_file", (route->flags & QD_ROUTE_READS_FILE) != 0, "resumable",
                     (route->flags & QD_ROUTE_RESUMABLE) != 0);
}

int main(void)
{
    json_t *routes = json_array();
    int failed = 0;
    for (qd_route_cursor cursor = {.lists = qd_routes}; qd_route_next(&cursor);)
        failed |= json_array_append_new(routes, describe_route(cursor.route));
    json_t *table = json_pack("{ss si si so}", "version", QD_VERSION, "max_name_bytes", QD_MAX_NAME_BYTES,
                              "max_session_bytes", QD_MAX_SESSION_BYTES, "routes", routes);
    failed |= json_dumpf(table, stdout, JSON_INDENT(1));
    json_decref(table);
    return failed != 0;
}
