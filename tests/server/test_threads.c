#include <criterion/criterion.h>
#include <unistd.h>

#include "server/resources/work_slots.h"
#include "server/resources/workers.h"

TestSuite(pool, .timeout = 60);
TestSuite(work_slots, .timeout = 60);

static qd_error err;

static void count_visit(void *visits, size_t index)
{
    ((int *)visits)[index]++;
}

/* Returns NULL if every task of every run was done exactly once. */
static void *run_many(void *state)
{
    const qd_workers *workers = state;
    for (size_t count = 0; count < 200; count++) {
        int visits[200] = {0};
        workers->run(workers->state, count, count_visit, visits);
        for (size_t i = 0; i < QD_COUNT(visits); i++)
            if (visits[i] != (i < count))
                return state;
    }
    return NULL;
}

Test(pool, serves_many_callers_at_once)
{
    for (size_t threads = 1; threads <= 4; threads += 3) {
        const qd_workers *workers = NULL;
        cr_assert_eq(qd_workers_start(threads, &workers, &err), QD_OK);
        pthread_t callers[6];
        for (size_t i = 0; i < QD_COUNT(callers); i++)
            pthread_create(&callers[i], NULL, run_many, (void *)workers);
        for (size_t i = 0; i < QD_COUNT(callers); i++) {
            void *failed = NULL;
            pthread_join(callers[i], &failed);
            cr_assert_null(failed);
        }
        qd_workers_stop(workers);
    }
}

static void meet(void *barrier, size_t index)
{
    (void)index;
    pthread_barrier_wait(barrier);
}

/* The three tasks wait for each other, and the pool has two workers. So this ends only if the caller runs a task
 * too. */
Test(pool, runs_as_many_tasks_at_once_as_it_says)
{
    const qd_workers *workers = NULL;
    cr_assert_eq(qd_workers_start(3, &workers, &err), QD_OK);
    cr_assert_eq(workers->threads, 3);
    pthread_barrier_t barrier;
    pthread_barrier_init(&barrier, NULL, 3);
    workers->run(workers->state, 3, meet, &barrier);
    qd_workers_stop(workers);
}

static qd_work_slots slots;
static size_t entered;
static bool has_waited;

typedef struct visitor {
    pthread_t thread;
    size_t position;
    qd_status status;
    bool has_waited;
} visitor;

static void *visit(void *state)
{
    visitor *own = state;
    qd_error own_err;
    own->status = qd_work_slots_take(&slots, &own->has_waited, &own_err);
    if (own->status == QD_OK) {
        own->position = entered++;
        qd_work_slots_release(&slots);
    }
    return NULL;
}

static void queue_behind_one(visitor *visitors, size_t count)
{
    qd_work_slots_init(&slots, 1, 1000);
    cr_assert_eq(qd_work_slots_take(&slots, &has_waited, &err), QD_OK);
    for (size_t i = 0; i < count; i++) {
        pthread_create(&visitors[i].thread, NULL, visit, &visitors[i]);
        while (slots.waiting <= i)
            usleep(1000);
    }
}

Test(work_slots, serves_in_order)
{
    visitor visitors[8];
    queue_behind_one(visitors, QD_COUNT(visitors));
    qd_work_slots_release(&slots);
    for (size_t i = 0; i < QD_COUNT(visitors); i++) {
        pthread_join(visitors[i].thread, NULL);
        cr_assert(visitors[i].status == QD_OK && visitors[i].position == i && visitors[i].has_waited);
    }
    cr_assert(slots.running == 0 && !has_waited);
}

Test(work_slots, closing_sends_waiters_away)
{
    visitor waiter;
    queue_behind_one(&waiter, 1);
    qd_work_slots_close(&slots);
    pthread_join(waiter.thread, NULL);
    cr_assert_eq(waiter.status, QD_UNAVAILABLE);
}

Test(work_slots, a_waiter_that_gives_up_takes_no_slot)
{
    qd_work_slots_init(&slots, 2, 0.01);
    cr_assert_eq(qd_work_slots_take(&slots, &has_waited, &err), QD_OK);
    cr_assert_eq(qd_work_slots_take(&slots, &has_waited, &err), QD_OK);
    cr_assert_eq(qd_work_slots_take(&slots, &has_waited, &err), QD_BUSY);
    qd_work_slots_release(&slots);
    cr_assert_eq(qd_work_slots_take(&slots, &has_waited, &err), QD_OK);
    cr_assert(slots.running == 2 && slots.waiting == 0);
}
