/* The whole API in this process, on a store in memory, with no HTTP. Aborts if the test itself runs out of memory. */
#ifndef QD_TESTS_SUPPORT_SERVICE_H
#define QD_TESTS_SUPPORT_SERVICE_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api/calibration/calibrator_locks.h"
#include "api/call/long_calls.h"
#include "api/routes/routes.h"
#include "api/weights/cache.h"
#include "server/store/open.h"

typedef struct test_reply {
    int status;
    bool is_json;
    bool is_cut; /* Its stream failed after the status was given. */
    char *body;  /* With a NUL after it. The caller frees it. */
    size_t size;
} test_reply;

static inline qd_bytes test_text(const char *text)
{
    return (qd_bytes){(const uint8_t *)text, strlen(text)};
}

static inline qd_service test_service_open(const qd_allocator *allocator)
{
    qd_service service = {
        .routes = qd_routes, .kernels = qd_kernels_best(), .allocator = allocator, .limits = {1 << 20, 1 << 22}};
    qd_error err;
    service.weight_cache = qd_weight_cache_new(1 << 20, QD_EVICT_FOR_CYCLES, &err);
    service.calibrator_locks = qd_calibrator_locks_new(&err);
    service.factor_cache = qd_weight_cache_new(1 << 20, QD_EVICT_OLDEST, &err);
    service.long_calls = qd_long_calls_new(&err);
    if (!service.weight_cache || !service.factor_cache || !service.long_calls || !service.calibrator_locks ||
        qd_store_open(&(qd_store_options){.location = "memory"}, &service.store, &err) != QD_OK)
        abort();
    return service;
}

static inline void test_service_close(qd_service *service)
{
    free(service->calibrator_locks);
    free(service->long_calls);
    qd_weight_cache_free(service->factor_cache);
    qd_weight_cache_free(service->weight_cache);
    qd_store_close(service->store);
}

static inline test_reply test_read_response(const qd_response *response)
{
    test_reply reply = {.status = response->status, .is_json = strstr(response->content_type, "json") != NULL};
    FILE *body = open_memstream(&reply.body, &reply.size);
    if (!body)
        abort();
    for (size_t i = 0; !response->stream.read && i < response->pieces.count; i++) {
        if (response->pieces.items[i].size > 0)
            fwrite(response->pieces.items[i].data, 1, response->pieces.items[i].size, body);
    }
    for (uint64_t sent = 0; response->stream.read && sent < response->stream.size && !reply.is_cut;) {
        uint8_t piece[4099];
        size_t written = 0;
        qd_error err;
        reply.is_cut = response->stream.read(response->stream.state, piece, sizeof piece, &written, &err) != QD_OK;
        sent += reply.is_cut ? 0 : fwrite(piece, 1, written, body);
    }
    fclose(body);
    return reply;
}

/* Makes one call, feeding `body` in two pieces. */
static inline test_reply test_call(const qd_service *service, qd_request request, qd_bytes body)
{
    request.content_length = (int64_t)body.size;
    qd_error err;
    qd_call *call = qd_call_begin(service, &request, &err);
    if (!call) {
        qd_problem problem;
        return test_read_response(qd_problem_response(&err, &problem));
    }
    const size_t half = body.size / 2;
    if (half > 0)
        qd_call_feed(call, (qd_bytes){body.data, half});
    if (body.size > 0)
        qd_call_feed(call, (qd_bytes){body.data + half, body.size - half});
    const test_reply reply = test_read_response(qd_call_finish(call));
    qd_call_free(call);
    return reply;
}

static inline int test_call_status(const qd_service *service, const char *method, const char *target, const char *body)
{
    const test_reply reply = test_call(service, (qd_request){.method = method, .target = target}, test_text(body));
    free(reply.body);
    return reply.status;
}

/* Gives session `s` a calibrator of each kind, and weights `a.weight` and `b.weight` of shape [2, 4]. */
static inline void test_fill_session(const qd_service *service)
{
    static const char *const targets[] = {
        "/calibrate?session=s&name=max&axis=-1&track_amax=true",
        "/calibrate?session=s&name=histogram&method=percentile",
        "/calibrate?session=s&name=average&method=moving_average",
        "/calibrate?session=s&name=moments&method=moments",
        "/sessions/s/weights/a.weight",
        "/sessions/s/weights/b.weight?block_size=2",
    };
    for (size_t i = 0; i < QD_COUNT(targets); i++) {
        if (test_call_status(service, "PUT", targets[i], "[[1, -2, 0.5, 0], [0.25, 3, -1, 2]]") != 200)
            abort();
    }
}

/* All that can be read of the list of sessions and of session `s`, as one body. */
static inline test_reply test_snapshot(const qd_service *service)
{
    static const char *const targets[] = {
        "/sessions",           "/sessions/s/calibrators?method=max", "/sessions/s/export?to=state",
        "/sessions/s/weights", "/sessions/s/weights/a.weight",       "/sessions/s/weights/b.weight",
    };
    test_reply all = {.status = 200};
    FILE *joined = open_memstream(&all.body, &all.size);
    if (!joined)
        abort();
    for (size_t i = 0; i < QD_COUNT(targets); i++) {
        const test_reply part = test_call(service, (qd_request){.method = "GET", .target = targets[i]}, test_text(""));
        fwrite(part.body, 1, part.size, joined);
        free(part.body);
    }
    fclose(joined);
    return all;
}

static inline bool test_same_reply(const test_reply *a, const test_reply *b)
{
    return a->status == b->status && a->size == b->size && memcmp(a->body, b->body, a->size) == 0;
}

#endif
