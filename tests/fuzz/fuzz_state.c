/* Fuzzes /merge. A refused file must leave no session. A merged one must be readable, and its export must merge into
 * another session that exports the same bytes. */
#include "tests/fuzz/properties.h"
#include "tests/support/service.h"

static test_reply call(const qd_service *service, const char *method, const char *target, qd_bytes body)
{
    const test_reply reply = test_call(service, (qd_request){.method = method, .target = target}, body);
    REQUIRE(reply.status < 500);
    return reply;
}

static void check_merged(const qd_service *service)
{
    REQUIRE(test_call_status(service, "GET", "/sessions/a/calibrators", "") < 500);
    REQUIRE(test_call_status(service, "GET", "/sessions/a/calibrators?method=entropy", "") < 500);
    REQUIRE(test_call_status(service, "GET", "/sessions/a/export?to=pytorch_quantization", "") < 500);

    const test_reply first = call(service, "GET", "/sessions/a/export?to=state", test_text(""));
    if (first.status == 200) {
        const test_reply merged =
            call(service, "POST", "/sessions/b/merge", (qd_bytes){(const uint8_t *)first.body, first.size});
        const test_reply second = call(service, "GET", "/sessions/b/export?to=state", test_text(""));
        REQUIRE(merged.status == 200 && test_same_reply(&first, &second));
        REQUIRE(test_call_status(service, "DELETE", "/sessions/b", "") == 200);
        free(merged.body);
        free(second.body);
    }
    free(first.body);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static qd_service service;
    if (!service.store)
        service = test_service_open(NULL);

    const test_reply reply = call(&service, "POST", "/sessions/a/merge", (qd_bytes){data, size});
    if (reply.status == 200)
        check_merged(&service);
    REQUIRE(test_call_status(&service, "DELETE", "/sessions/a", "") == (reply.status == 200 ? 200 : 404));
    free(reply.body);
    return 0;
}
