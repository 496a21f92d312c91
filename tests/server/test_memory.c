#include <criterion/criterion.h>
#include <math.h>
#include <string.h>

#include "api/clock.h"
#include "server/resources/memory.h"

#define MIB ((size_t)1 << 20)

static qd_memory memory = {.budget = 16 * MIB, .lock = PTHREAD_MUTEX_INITIALIZER};
static qd_account accounts[3];
static qd_error err;

static void set_up(void)
{
    for (size_t i = 0; i < QD_COUNT(accounts); i++)
        accounts[i].memory = &memory;
}

static void tear_down(void)
{
    cr_expect_eq(memory.used, 0);
    qd_memory_release_idle(&memory, INFINITY);
}

TestSuite(memory, .init = set_up, .fini = tear_down);

static void *take(size_t call, size_t size)
{
    const qd_allocator allocator = qd_account_allocator(&accounts[call]);
    void *block = allocator.take(allocator.state, size, &err);
    cr_assert_eq((uintptr_t)block % 64, 0);
    return block ? memset(block, 1, size) : NULL;
}

static void give_back(size_t call, void *block, size_t size)
{
    cr_assert_not_null(block, "%s", err.detail);
    const qd_allocator allocator = qd_account_allocator(&accounts[call]);
    allocator.give_back(allocator.state, block, size);
}

Test(memory, a_call_is_busy_only_if_it_could_fit_alone)
{
    void *first = take(0, 8 * MIB);
    cr_assert(!take(1, 8 * MIB) && err.status == QD_BUSY);
    cr_assert(!take(0, 8 * MIB) && err.status == QD_TOO_LARGE);
    cr_assert(!take(1, 15 * MIB) && err.status == QD_TOO_LARGE);
    cr_assert(!take(1, SIZE_MAX) && err.status == QD_TOO_LARGE);
    give_back(0, first, 8 * MIB);
    give_back(1, take(1, 8 * MIB), 8 * MIB);
}

Test(memory, newcomers_leave_room_for_the_results_of_earlier_calls)
{
    void *body = take(0, 9 * MIB);
    cr_assert(!take(1, MIB) && err.status == QD_BUSY);
    give_back(0, take(0, 5 * MIB), 5 * MIB);
    give_back(0, body, 9 * MIB);
}

Test(memory, large_calls_cannot_starve_small_ones)
{
    void *large = take(0, 14 * MIB);
    cr_assert(!take(1, MIB) && err.status == QD_BUSY);

    qd_account small[5] = {0};
    void *blocks[QD_COUNT(small)];
    for (size_t i = 0; i < QD_COUNT(small); i++) {
        small[i].memory = &memory;
        blocks[i] = qd_account_allocator(&small[i]).take(&small[i], QD_SMALL_CALL_BYTES, &err);
        cr_assert_eq(blocks[i] != NULL, i < 4, "2 MiB are kept for small calls");
    }
    accounts[2].is_exempt = true;
    give_back(2, take(2, 4096), 4096);
    cr_assert(!take(2, MIB) && err.status == QD_BUSY, "only a small call is exempt");

    for (size_t i = 0; i < 4; i++)
        qd_account_allocator(&small[i]).give_back(&small[i], blocks[i], QD_SMALL_CALL_BYTES);
    give_back(0, large, 14 * MIB);
}

#ifndef QD_SEPARATE_ALLOCATIONS

Test(memory, a_large_block_is_reused_and_then_released)
{
    void *first = take(0, 4 * MIB + 100);
    give_back(0, first, 4 * MIB + 100);
    void *second = take(1, 4 * MIB + 5000);
    cr_assert_eq(second, first);
    cr_assert_eq(memory.idle, 0);
    give_back(1, second, 4 * MIB + 5000);

    qd_memory_release_idle(&memory, qd_seconds() - 1000);
    cr_assert_eq(memory.idle, 4 * MIB + MIB / 2);
    qd_memory_release_idle(&memory, qd_seconds() + QD_IDLE_BLOCK_SECONDS + 1);
    cr_assert_eq(memory.idle, 0);
}

Test(memory, idle_blocks_stay_within_the_budget)
{
    for (size_t size = MIB; size <= 14 * MIB; size += MIB) {
        void *block = take(0, size);
        cr_assert_leq(memory.used + memory.idle, memory.budget);
        give_back(0, block, size);
        cr_assert_leq(memory.idle, memory.budget / 2);
    }
}

#endif

Test(memory, a_slow_upload_is_charged_as_it_arrives)
{
    uint8_t *body = take(0, 12 * MIB);
    cr_assert_eq(qd_account_fill(&accounts[0], body, 12 * MIB, MIB, &err), QD_OK);
    const double began = accounts[0].upload.since;
    qd_memory_trim_uploads(&memory, began);
    cr_assert_null(take(1, 8 * MIB));

    qd_memory_trim_uploads(&memory, began + 1);
    cr_assert_eq(memory.used, 2 * MIB);
    cr_assert(body[0] == 1 && body[MIB - 1] == 1);
    void *other = take(1, 8 * MIB);
    cr_assert_not_null(other);
    cr_assert_eq(qd_account_fill(&accounts[0], body, 12 * MIB, 5 * MIB, &err), QD_OK);
    cr_assert_eq(qd_account_fill(&accounts[0], body, 12 * MIB, 7 * MIB, &err), QD_BUSY);
    give_back(1, other, 8 * MIB);
    cr_assert_eq(qd_account_fill(&accounts[0], body, 12 * MIB, 7 * MIB, &err), QD_OK);
    cr_assert_eq(memory.used, 8 * MIB);
    give_back(0, body, 12 * MIB);
}

Test(memory, an_upload_that_will_soon_end_keeps_its_room)
{
    uint8_t *body = take(0, 12 * MIB);
    cr_assert_eq(qd_account_fill(&accounts[0], body, 12 * MIB, 6 * MIB, &err), QD_OK);
    qd_memory_trim_uploads(&memory, accounts[0].upload.since + 0.5);
    cr_assert_eq(memory.used, 12 * MIB);
    give_back(0, body, 12 * MIB);
}
