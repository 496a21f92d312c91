#include "tests/api/faults/failing_heap.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>

static _Thread_local struct {
    int64_t countdown;
    bool persists;
    bool failed;
} fault;

static atomic_long held;

static bool fails_now(void)
{
    if (fault.countdown > 0 && --fault.countdown == 0) {
        fault.failed = true;
        return true;
    }
    return fault.failed && fault.persists;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses): the linker's --wrap chooses these names. */
#define WRAP(result, name, failure, parameters, arguments)                                                             \
    result __real_##name parameters;                                                                                   \
    result __wrap_##name parameters;                                                                                   \
    result __wrap_##name parameters                                                                                    \
    {                                                                                                                  \
        return fails_now() ? (failure) : __real_##name arguments;                                                      \
    }

WRAP(void *, malloc, NULL, (size_t size), (size))
WRAP(void *, calloc, NULL, (size_t count, size_t size), (count, size))
WRAP(void *, realloc, NULL, (void *old, size_t size), (old, size))
WRAP(char *, strdup, NULL, (const char *text), (text))
WRAP(void *, aligned_alloc, NULL, (size_t alignment, size_t size), (alignment, size))
WRAP(int, posix_memalign, ENOMEM, (void **out, size_t alignment, size_t size), (out, alignment, size))
/* NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses) */

void fail_allocation(int64_t n, bool persists)
{
    fault.countdown = n;
    fault.persists = persists;
    fault.failed = false;
}

bool allocation_failed(void)
{
    return fault.failed;
}

static void *take(void *state, size_t size, qd_error *err)
{
    (void)state;
    void *block = NULL;
    if (posix_memalign(&block, 64, size) != 0) {
        qd_set_error(err, QD_NO_MEMORY, NULL, "injected");
        return NULL;
    }
    held++;
    return block;
}

static void give_back(void *state, void *block, size_t size)
{
    (void)state;
    (void)size;
    held--;
    free(block);
}

const qd_allocator counting_allocator = {take, give_back, NULL};

long blocks_held(void)
{
    return held;
}
