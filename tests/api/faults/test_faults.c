/* Fails the Nth allocation or the Nth store step of a call, for every N, either alone or with all later ones. Under
 * AddressSanitizer each arena allocation is a malloc of its own, so that build reaches every one. */
#include <criterion/criterion.h>

#include "api/routes/routes.h"
#include "server/store/testing.h"
#include "tests/api/faults/failing_heap.h"
#include "tests/support/routes.h"
#include "tests/support/service.h"

#define MATRIX "[[4, -8, 1, 0.5], [2, 0, -6, 7]]"

typedef struct scenario {
    const char *method;
    const char *target;
    const char *body;
    /* If `body` is NULL, the body is the reply to a GET of this target. If both are NULL, it is a large .npy file. */
    const char *body_from;
} scenario;

static const scenario writes[] = {
    {"POST", "/calibrate?session=s", "{\"tensors\": {\"max\": " MATRIX ", \"histogram\": [9], \"n\\u00e9w\": [1]}}",
     NULL},
    {"POST", "/calibrate?session=s&name=max", NULL, "/sessions/s/weights/a.weight?format=npy"},
    {"POST", "/calibrate?session=s&name=average", NULL, "/sessions/s/weights/a.weight?format=safetensors"},
    {"POST", "/calibrate?session=s&name=histogram", NULL, NULL},
    {"POST", "/calibrate?session=s&name=histogram", MATRIX, NULL},
    {"POST", "/calibrate?session=s&name=histogram&percentile=99.99", MATRIX, NULL},
    {"POST", "/calibrate?method=entropy", "1,2\n3,4\n", NULL},
    {"POST", "/fake-quantize?session=s&name=max&observe=true", MATRIX, NULL},
    {"POST", "/fake-quantize?session=s&name=new&observe=true&method=mse", MATRIX, NULL},
    {"POST", "/fake-quantize?session=s&name=histogram&observe=true", NULL, NULL},
    {"POST", "/fake-quantize?session=t&observe=true&method=moving_average&track_amax=true", MATRIX, NULL},
    {"POST", "/sessions/s/merge", NULL, "/sessions/s/export?to=state&exclude=average"},
    {"POST", "/calibrate?session=s&name=moments", MATRIX, NULL},
    {"POST", "/calibrate?session=s&method=moments", "{\"tensors\": {\"fresh\": [1, 2], \"moments\": " MATRIX "}}",
     NULL},
    {"POST", "/fake-quantize?session=s&name=moments&observe=true", MATRIX, NULL},
    {"PUT", "/sessions/s/weights/a.weight?dtype=int4&method=gptq&calibrator=moments", MATRIX, NULL},
    {"PUT", "/sessions/s/weights/a.weight?calibrator=moments", MATRIX, NULL},
    {"POST", "/sessions/s/reset", "", NULL},
    {"POST", "/sessions/s/freeze", "", NULL},
    {"PUT", "/sessions/s/calibrators/new", "{\"method\": \"mse\"}", NULL},
    {"DELETE", "/sessions/s/calibrators/max", "", NULL},
    {"POST", "/sessions", "{\"session\": \"t\", \"ttl_seconds\": 60}", NULL},
    {"POST", "/sessions?session=s&ttl_seconds=60", "", NULL},
    {"DELETE", "/sessions/s", "", NULL},
    {"PUT", "/sessions/s/weights/a.weight?dtype=int4&block_size=2&method=mse", MATRIX, NULL},
    {"PUT", "/sessions/s/weights/b.weight?axis=1", MATRIX, NULL},
    {"POST", "/sessions/s/weights", "{\"tensors\": {\"a.weight\": " MATRIX ", \"a.bias\": [1, 2]}}", NULL},
    {"POST", "/sessions/t/weights", NULL, "/sessions/s/weights/a.weight?format=safetensors"},
    {"DELETE", "/sessions/s/weights/a.weight", "", NULL},
};

static const scenario reads[] = {
    {"POST", "/quantize?session=s&name=histogram&dtype=int4&packed&report&format=safetensors", MATRIX, NULL},
    {"POST", "/quantize?axis=0", NULL, NULL},
    {"POST", "/dequantize", NULL, "/sessions/s/weights/a.weight?quantized&format=safetensors"},
    {"POST", "/fake-quantize/gradient?learnable&axis=0", "{\"input\": " MATRIX ", \"gradients\": " MATRIX "}", NULL},
    {"POST", "/linear?session=s&weights=a.weight&bias=1,2", MATRIX, NULL},
    {"POST", "/linear?session=s&weights=b.weight&activations=float", MATRIX, NULL},
    {"POST", "/linear?session=s&weights=b.weight&activations=per_block", MATRIX, NULL},
    {"POST", "/tf/quantized_concat?T=quint8&concat_dim=0&input_mins=0,1&input_maxes=2,3", "[[1], [2, 3]]", NULL},
    {"POST", "/oneflow/moving_average_min_max_observer?current_train_step=0", MATRIX, NULL},
    {"GET", "/sessions", "", NULL},
    {"GET", "/sessions/s/calibrators", "", NULL},
    {"GET", "/sessions/s/calibrators/histogram?histogram&method=entropy", "", NULL},
    {"GET", "/sessions/s/export?to=state", "", NULL},
    {"GET", "/sessions/s/export?to=onnxruntime&exclude=max", "", NULL},
    {"GET", "/sessions/s/export?to=tensorrt&exclude=max", "", NULL},
    {"GET", "/sessions/s/export?to=pytorch_quantization", "", NULL},
    {"GET", "/sessions/s/export?to=compressed-tensors", "", NULL},
    {"GET", "/sessions/s/export?to=compressed-tensors&file=config", "", NULL},
    {"PUT", "/sessions/s/export?to=compressed-tensors&file=config", "{\"text_config\": {\"vocab_size\": 2}}", NULL},
    {"GET", "/sessions/s/weights", "", NULL},
    {"GET", "/sessions/s/weights/a.weight", "", NULL},
};

typedef struct fault {
    bool in_store;
    bool persists;
    qd_status store_status;
} fault;

/* Makes the call with fault number `n`. `reached` is false once the call has fewer steps than that. */
static test_reply call_with_fault(const qd_service *service, qd_request request, qd_bytes body, fault kind, int64_t n,
                                  bool *reached)
{
    if (kind.in_store)
        qd_store_fail_step(service->store, n, kind.store_status, kind.persists);
    else
        fail_allocation(n, kind.persists);
    const test_reply reply = test_call(service, request, body);
    *reached = kind.in_store ? qd_store_step_failed(service->store) : allocation_failed();
    fail_allocation(0, false);
    qd_store_fail_step(service->store, 0, QD_OK, false);
    return reply;
}

static qd_bytes large_npy(void)
{
    enum { HEADER = 128, DATA = 512 << 10 };
    static const char start[] = "\x93NUMPY\1\0\x76\0{'descr': '<f4', 'fortran_order': False, 'shape': (4, 32768)}";
    static uint8_t file[HEADER + DATA];
    memcpy(memset(file, ' ', sizeof file), start, sizeof start - 1);
    file[HEADER - 1] = '\n';
    return (qd_bytes){file, sizeof file};
}

static void fail_each_step(const scenario *call, fault kind, bool is_write)
{
    qd_service service = test_service_open(&counting_allocator);
    test_fill_session(&service);
    const qd_request fetch = {.method = "GET", .target = call->body_from ? call->body_from : "/healthz"};
    const test_reply file = test_call(&service, fetch, test_text(""));
    const qd_bytes binary = call->body_from ? (qd_bytes){(const uint8_t *)file.body, file.size} : large_npy();
    const qd_bytes body = call->body ? test_text(call->body) : binary;
    const test_reply before = test_snapshot(&service);
    const qd_request request = {.method = call->method, .target = call->target, .idempotency_key = "key"};

    int64_t n = 0;
    for (bool reached = true; reached;) {
        const test_reply reply = call_with_fault(&service, request, body, kind, ++n, &reached);
        const test_reply after = test_snapshot(&service);
        const bool changed = !test_same_reply(&before, &after);
        if (reached) {
            /* The fault is the daemon's, so the reply must not blame the client. */
            cr_assert(reply.status > 500 || reply.is_cut, "%s, fault %lld: %d %s", call->target, (long long)n,
                      reply.status, reply.body);
            cr_assert_not(changed, "%s, fault %lld: the state has changed", call->target, (long long)n);
        } else {
            /* This try met no fault, so it must take effect. It would not if a failed try had left a receipt to
             * replay. */
            cr_assert_eq(reply.status, 200, "%s: %s", call->target, reply.body);
            cr_assert_eq(changed, is_write, "%s", call->target);
        }
        cr_assert_eq(blocks_held(), 0, "%s, fault %lld: a leak", call->target, (long long)n);
        free(reply.body);
        free(after.body);
    }
    cr_assert_gt(n, 1, "%s met no fault", call->target);
    free(file.body);
    free(before.body);
    test_service_close(&service);
}

static void fail_each_write(fault kind)
{
    for (size_t i = 0; i < QD_COUNT(writes); i++)
        fail_each_step(&writes[i], kind, true);
}

Test(faults, one_allocation_in_a_write)
{
    fail_each_write((fault){0});
}

Test(faults, all_later_allocations_in_a_write)
{
    fail_each_write((fault){.persists = true});
}

Test(faults, one_store_step)
{
    fail_each_write((fault){.in_store = true, .store_status = QD_UNAVAILABLE});
}

Test(faults, all_later_store_steps)
{
    fail_each_write((fault){.in_store = true, .persists = true, .store_status = QD_FULL});
}

Test(faults, one_allocation_in_a_read)
{
    for (size_t i = 0; i < QD_COUNT(reads); i++)
        fail_each_step(&reads[i], (fault){0}, false);
}

Test(faults, every_route_that_writes_has_a_scenario)
{
    for (qd_route_cursor cursor = {.lists = qd_routes}; qd_route_next(&cursor);) {
        bool is_covered = false;
        for (size_t i = 0; i < QD_COUNT(writes); i++)
            is_covered |= qd_route_find(qd_routes, writes[i].method, writes[i].target) == cursor.route;
        cr_expect_eq(is_covered, test_route_may_write(cursor.route), "%s", cursor.route->path);
    }
}
