/* An observe=true call whose calibrator is written by another call before it can commit. The call's allocator makes the
 * other calls, so that they come at known points. If they had to wait for the call, they would wait for ever. */
#include <criterion/criterion.h>

#include "tests/api/faults/failing_heap.h"
#include "tests/support/service.h"

#define OBSERVE "/fake-quantize?session=s&observe=true"

/* Only the body and the output need blocks this large. */
enum { HEADER_BYTES = 128, DATA_BYTES = 4 << 20 };

typedef struct race {
    qd_service others;      /* The same store as the observing call's, with the plain allocator. */
    const char *overtaking; /* The target that is posted to while the first output is made. */
    int64_t fault;          /* The allocation after that which fails, or 0. */
    int large_blocks;
    test_reply overtaken_state; /* The snapshot just after the overtaking call. */
} race;

static void overtake(const qd_service *service, const char *target)
{
    cr_assert_eq(test_call_status(service, "POST", target, strstr(target, "/calibrate") ? "[[-50, 90]]" : ""), 200);
}

static void *take_and_interfere(void *state, size_t size, qd_error *err)
{
    race *running = state;
    if (size >= DATA_BYTES) {
        running->large_blocks++;
        /* With a fault armed, this write would meet the fault in place of the call under test. */
        if (running->fault == 0)
            cr_assert_eq(test_call_status(&running->others, "POST", "/calibrate?session=bystander", "[1]"), 200);
    }
    void *block = counting_allocator.take(NULL, size, err);
    if (size >= DATA_BYTES && running->large_blocks == 2) {
        overtake(&running->others, running->overtaking);
        running->overtaken_state = test_snapshot(&running->others);
        fail_allocation(running->fault, false);
    }
    return block;
}

static qd_bytes large_batch(void)
{
    static const char start[] = "\x93NUMPY\1\0\x76\0{'descr': '<f4', 'fortran_order': False, 'shape': (1, 1048576)}";
    static uint8_t file[HEADER_BYTES + DATA_BYTES];
    memcpy(memset(file, ' ', HEADER_BYTES), start, sizeof start - 1);
    file[HEADER_BYTES - 1] = '\n';
    memcpy(file + HEADER_BYTES, (const float[]){0.3F, -1.7F, 2.9F}, 3 * sizeof(float));
    return (qd_bytes){file, sizeof file};
}

static qd_service open_with(const char *first_call)
{
    const qd_service service = test_service_open(NULL);
    cr_assert_eq(test_call_status(&service, "POST", first_call, "[[-4, 8]]"), 200);
    return service;
}

static test_reply observe(qd_service service, const qd_allocator *allocator)
{
    service.allocator = allocator;
    service.limits.max_body = 2 * (size_t)DATA_BYTES;
    return test_call(&service, (qd_request){.method = "POST", .target = OBSERVE}, large_batch());
}

static test_reply observe_in_race(race *running)
{
    qd_allocator allocator = counting_allocator;
    allocator.take = take_and_interfere;
    allocator.state = running;
    return observe(running->others, &allocator);
}

static test_reply state_of(const qd_service *service)
{
    return test_call(service, (qd_request){.method = "GET", .target = "/sessions/s/export?to=state"}, test_text(""));
}

static void expect_same(test_reply a, test_reply b, const char *what)
{
    cr_expect(a.status == 200 && test_same_reply(&a, &b), "%s", what);
    free(a.body);
    free(b.body);
}

Test(overtaken, the_reply_is_made_again_while_other_sessions_write, .timeout = 120)
{
    static const struct {
        const char *first_call, *overtaking;
    } races[] = {
        {"/calibrate?session=s", "/calibrate?session=s"},
        {"/calibrate?session=s&method=moving_average&track_amax=true", "/calibrate?session=s"},
        {"/calibrate?session=s&method=mse", "/calibrate?session=s"},
        {"/calibrate?session=s", "/sessions/s/reset"},
        {"/calibrate?session=s&name=other", "/calibrate?session=s&axis=0"},
    };
    for (size_t i = 0; i < QD_COUNT(races); i++) {
        race running = {.others = open_with(races[i].first_call), .overtaking = races[i].overtaking};
        const test_reply reply = observe_in_race(&running);
        cr_expect_eq(running.large_blocks, 3, "race %zu: the body and two outputs", i);

        qd_service in_order = open_with(races[i].first_call);
        overtake(&in_order, races[i].overtaking);
        expect_same(reply, observe(in_order, NULL), races[i].overtaking);
        expect_same(state_of(&running.others), state_of(&in_order), races[i].overtaking);
        free(running.overtaken_state.body);
        test_service_close(&running.others);
        test_service_close(&in_order);
    }
}

Test(overtaken, a_failure_in_the_second_try_changes_nothing_and_leaves_no_lock, .timeout = 120)
{
    int64_t n = 0;
    for (bool reached = true; reached;) {
        race running = {.others = open_with("/calibrate?session=s&method=moving_average&track_amax=true"),
                        .overtaking = "/calibrate?session=s",
                        .fault = ++n};
        const test_reply reply = observe_in_race(&running);
        reached = allocation_failed();
        fail_allocation(0, false);
        const test_reply after = test_snapshot(&running.others);
        cr_assert_eq(reply.status, reached ? 503 : 200, "fault %lld", (long long)n);
        cr_assert_eq(test_same_reply(&after, &running.overtaken_state), reached, "fault %lld", (long long)n);
        cr_assert_eq(blocks_held(), 0);
        cr_assert_eq(test_call_status(&running.others, "POST", "/calibrate?session=s", "[1]"), 200);
        free(reply.body);
        free(after.body);
        free(running.overtaken_state.body);
        test_service_close(&running.others);
    }
    cr_assert_gt(n, 2);
}
