/* Fuzzes whole calls, on a session that holds calibrators and weights. An input is "METHOD TARGET", a newline and the
 * body. No call may get a 5xx, JSON replies must be strict JSON, and a refusal must change nothing. */
#include <jansson.h>

#include "tests/fuzz/properties.h"
#include "tests/support/routes.h"
#include "tests/support/service.h"

static qd_service service;
static test_reply filled;

/* Every input meets the same state, so that a fault can be replayed from its input alone. */
static void start_afresh(void)
{
    if (service.store) {
        test_service_close(&service);
        free(filled.body);
    }
    service = test_service_open(NULL);
    test_fill_session(&service);
    filled = test_snapshot(&service);
}

static void check_call(qd_request request, qd_bytes body)
{
    const test_reply reply = test_call(&service, request, body);
    REQUIRE(reply.status < 500 && !reply.is_cut);
    if (reply.is_json && reply.size < 65536) {
        json_t *parsed = json_loadb(reply.body, reply.size, JSON_DECODE_INT_AS_REAL | JSON_REJECT_DUPLICATES, NULL);
        REQUIRE(json_is_object(parsed));
        REQUIRE(reply.status == 200 || json_string_length(json_object_get(parsed, "detail")) > 0);
        json_decref(parsed);
    }
    free(reply.body);
    const qd_route *route = qd_route_find(qd_routes, request.method, request.target);
    if (!route || !test_route_may_write(route))
        return;

    const test_reply after = test_snapshot(&service);
    const bool changed = !test_same_reply(&filled, &after);
    free(after.body);
    REQUIRE(reply.status == 200 || !changed);
    if (changed)
        start_afresh();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!service.store)
        start_afresh();
    const uint8_t *newline = memchr(data, '\n', size);
    if (!newline)
        return 0;
    char *line = strndup((const char *)data, (size_t)(newline - data));
    REQUIRE(line);
    char *space = strchr(line, ' ');
    if (space) {
        *space = '\0';
        check_call((qd_request){.method = line, .target = space + 1},
                   (qd_bytes){newline + 1, size - (size_t)(newline + 1 - data)});
    }
    free(line);
    return 0;
}
