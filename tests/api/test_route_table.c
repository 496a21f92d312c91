/* Checks what the binder and the router assume of every route's declaration. */
#include <criterion/criterion.h>
#include <string.h>

#include "api/call/exchange.h"
#include "api/routes/routes.h"
#include "tests/support/routes.h"

typedef void (*route_check)(const qd_route *route, qd_binder *binder, const uint8_t *args);

static void check_every_route(route_check check)
{
    size_t count = 0;
    for (qd_route_cursor cursor = {.lists = qd_routes}; qd_route_next(&cursor); count++) {
        qd_error err;
        const qd_context context = {qd_kernels_best(), qd_arena_new(NULL, &err), NULL};
        uint8_t *args = qd_arena_zeroed(context.arena, 1, cursor.route->args_size, &err);
        qd_binder binder = {.context = &context};
        qd_binder_add(&binder, cursor.route->fields, args);
        check(cursor.route, &binder, args);
        qd_arena_free(context.arena);
    }
    cr_assert_gt(count, 30);
}

static size_t arg_size(qd_field_type type)
{
    static const size_t sizes[] = {
        [QD_FIELD_BOOL] = sizeof(qd_bool_arg),
        [QD_FIELD_INT] = sizeof(qd_int_arg),
        [QD_FIELD_CHOICE] = sizeof(qd_int_arg),
        [QD_FIELD_FLOAT] = sizeof(qd_number_arg),
        [QD_FIELD_DOUBLE] = sizeof(qd_number_arg),
        [QD_FIELD_TEXT] = sizeof(qd_text_arg),
        [QD_FIELD_SESSION] = sizeof(qd_text_arg),
        [QD_FIELD_NAME] = sizeof(qd_text_arg),
        [QD_FIELD_INTS] = sizeof(qd_ints_arg),
        [QD_FIELD_TEXTS] = sizeof(qd_texts_arg),
        [QD_FIELD_TENSOR] = sizeof(qd_tensor_arg),
        [QD_FIELD_FLOATS] = sizeof(qd_tensor_arg),
        [QD_FIELD_CODES] = sizeof(qd_tensor_arg),
        [QD_FIELD_FLOATS_LIST] = sizeof(qd_tensors_arg),
        [QD_FIELD_CODES_LIST] = sizeof(qd_tensors_arg),
        [QD_FIELD_NAMED] = sizeof(qd_tensors_arg),
        [QD_FIELD_IGNORED] = 0,
        [QD_FIELD_GROUP] = 0,
    };
    return sizes[type];
}

static void check_fields(const qd_route *route, qd_binder *binder, const uint8_t *args)
{
    cr_assert_lt(binder->count, QD_MAX_FIELDS, "%s leaves no room for the common fields", route->path);
    for (size_t i = 0; i < binder->count; i++) {
        const qd_field *field = binder->bindings[i].field;
        const size_t end = (size_t)((uint8_t *)binder->bindings[i].arg - args) + arg_size(field->type);
        cr_expect_leq(end, route->args_size, "%s: %s lies outside the arguments", route->path, field->name);
        cr_expect_not_null(field->help, "%s: %s has no help", route->path, field->name);
        for (size_t j = 0; j < i; j++)
            cr_expect_str_neq(field->name, binder->bindings[j].field->name, "%s: %s twice", route->path, field->name);
    }
}

Test(route_table, fields_are_distinct_described_and_within_their_struct)
{
    check_every_route(check_fields);
}

static void check_fallbacks(const qd_route *route, qd_binder *binder, const uint8_t *args)
{
    (void)args;
    for (size_t i = 0; i < binder->count; i++) {
        const qd_field *field = binder->bindings[i].field;
        if (!field->fallback)
            continue;
        qd_entry entry = {.name = field->name,
                          .kind = QD_ENTRY_TEXT,
                          .text = {(const uint8_t *)field->fallback, strlen(field->fallback)}};
        qd_error err = {0};
        cr_expect_eq(qd_bind_entries(binder, &(qd_entries){&entry, 1}, &err), QD_OK, "%s: %s", route->path, err.detail);
    }
}

Test(route_table, every_fallback_is_a_valid_value)
{
    check_every_route(check_fallbacks);
}

static void check_reachable(const qd_route *route, qd_binder *binder, const uint8_t *args)
{
    (void)args;
    static const char *const names[] = {[QD_GET] = "GET", [QD_POST] = "POST", [QD_PUT] = "PUT", [QD_DELETE] = "DELETE"};
    for (unsigned bit = QD_GET; bit <= QD_DELETE; bit <<= 1) {
        if (route->methods & bit)
            cr_expect_eq(qd_route_find(qd_routes, names[bit], route->path), route, "%s %s is hidden", names[bit],
                         route->path);
    }
    for (size_t i = 0; i < binder->count; i++) {
        if ((route->methods & QD_POST) && qd_field_holds_tensors(binder->bindings[i].field))
            cr_expect(route->methods & QD_PUT, "%s takes tensors, but not from curl -T", route->path);
    }
}

Test(route_table, every_route_can_be_reached)
{
    check_every_route(check_reachable);
}

static void check_access(const qd_route *route, qd_binder *binder, const uint8_t *args)
{
    (void)args;
    bool has_session = false;
    for (size_t i = 0; i < binder->count; i++) {
        const qd_field *field = binder->bindings[i].field;
        const bool is_session = field->type == QD_FIELD_SESSION;
        cr_expect_eq(is_session, strcmp(field->name, "session") == 0, "%s: %s", route->path, field->name);
        cr_expect(!is_session || !field->fallback, "%s: a default session would not be checked", route->path);
        has_session |= is_session;
    }
    const bool writes = route->access == QD_WRITES_SESSION || route->access == QD_WRITES_IF_OBSERVING;
    cr_expect_neq(route->access, QD_ACCESS_UNDECLARED, "%s", route->path);
    cr_expect_eq(writes, test_route_may_write(route), "%s", route->path);
    cr_expect_eq(writes || route->access == QD_READS_SESSION, has_session, "%s", route->path);
    cr_expect_eq(route->access == QD_WRITES_IF_OBSERVING, test_has_field(route->fields, "observe"), "%s", route->path);
}

Test(route_table, every_route_declares_the_access_that_its_fields_imply)
{
    check_every_route(check_access);
}

Test(route_table, paths_match_before_they_are_decoded)
{
    const char *target = "/sessions/a%20b/calibrators/%2Fconv%2F1+2?axis=0";
    const qd_route *route = qd_route_find(qd_routes, "GET", target);
    cr_assert_not_null(route);

    qd_error err;
    qd_arena *arena = qd_arena_new(NULL, &err);
    qd_binder binder = {.context = &(qd_context){.arena = arena}};
    qd_binder_add(&binder, route->fields, qd_arena_zeroed(arena, 1, route->args_size, &err));
    cr_assert_eq(qd_route_bind_path(&binder, route, target, &err), QD_OK);
    const qd_text_arg *session = binder.bindings[0].arg, *name = binder.bindings[1].arg;
    cr_expect_str_eq(session->value, "a b");
    cr_expect_str_eq(name->value, "/conv/1+2");
    qd_arena_free(arena);

    cr_expect_null(qd_route_find(qd_routes, "GET", "/sessions//calibrators"));
    cr_expect_null(qd_route_find(qd_routes, "GET", "/inf"));
    cr_expect_null(qd_route_find(qd_routes, "GET", "/infos"));
}
