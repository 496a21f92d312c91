#include "server/resources/memory.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "api/clock.h"

enum { HUGE_PAGES_FROM = 4 << 20 };

/* Blocks of MAPPED_FROM bytes and up come from mmap, and smaller ones from malloc. Under AddressSanitizer every block
 * comes from malloc, where overruns are detected. */
#ifdef QD_SEPARATE_ALLOCATIONS
#define MAPPED_FROM SIZE_MAX
#else
#define MAPPED_FROM ((size_t)128 << 10)
#endif

/* Rounds the size of a mapped block up to one of eight steps between powers of two, so that a freed block also fits a
 * later call of slightly different size. */
static size_t charged_size(size_t size)
{
    if (size < MAPPED_FROM)
        return size;
    const size_t step = (size_t)1 << (63 - __builtin_clzll(size) - 3);
    return qd_divide_up(size, step) * step;
}

/* Keeping freed blocks for reuse. */

static qd_idle_block remove_idle(qd_memory *memory, size_t index)
{
    const qd_idle_block block = memory->blocks[index];
    memory->block_count--;
    memmove(memory->blocks + index, memory->blocks + index + 1, (memory->block_count - index) * sizeof block);
    memory->idle -= block.size;
    return block;
}

/* Unmaps the oldest idle block if it was freed at or before `time`. Returns whether a block was unmapped. */
static bool release_oldest(qd_memory *memory, double time)
{
    pthread_mutex_lock(&memory->lock);
    const bool found = memory->block_count > 0 && memory->blocks[0].since <= time;
    const qd_idle_block block = found ? remove_idle(memory, 0) : (qd_idle_block){0};
    pthread_mutex_unlock(&memory->lock);
    if (found)
        munmap(block.start, block.size);
    return found;
}

/* Takes the most recently freed block of this size, which is the likeliest to be in a CPU cache. Returns NULL if there
 * is none. */
static void *reuse_idle(qd_memory *memory, size_t size)
{
    QD_HOLD(&memory->lock);
    for (size_t i = memory->block_count; i > 0; i--)
        if (memory->blocks[i - 1].size == size)
            return remove_idle(memory, i - 1).start;
    return NULL;
}

static void keep_idle(qd_memory *memory, void *start, size_t size)
{
    pthread_mutex_lock(&memory->lock);
    const qd_idle_block dropped =
        memory->block_count == QD_MAX_IDLE_BLOCKS ? remove_idle(memory, 0) : (qd_idle_block){0};
    memory->blocks[memory->block_count++] = (qd_idle_block){start, size, qd_seconds()};
    memory->idle += size;
    pthread_mutex_unlock(&memory->lock);
    if (dropped.start)
        munmap(dropped.start, dropped.size);
}

/* Charging calls against the budget. */

static qd_status charge(qd_account *account, size_t size, qd_error *err)
{
    qd_memory *memory = account->memory;
    const size_t for_large_calls = memory->budget - memory->budget / 8;
    const size_t call_total = account->used + size;
    if (call_total > for_large_calls)
        return qd_fail(err, QD_TOO_LARGE, NULL,
                       "this call needs at least %zu bytes of memory, and one call may hold %zu; send less at a time, "
                       "or raise --max-memory",
                       call_total, for_large_calls);

    size_t ceiling = for_large_calls;
    if (call_total <= QD_SMALL_CALL_BYTES)
        ceiling = account->is_exempt ? SIZE_MAX : memory->budget;
    else if (!account->has_been_large)
        ceiling = qd_min_size(ceiling, call_total + memory->budget / 2);
    size_t used = memory->used;
    do {
        if (used + size > ceiling)
            return qd_fail(err, QD_BUSY, NULL,
                           "other calls hold the memory that this one needs; retry shortly, or raise --max-memory");
    } while (!atomic_compare_exchange_weak(&memory->used, &used, used + size));
    account->used += size;
    if (call_total > QD_SMALL_CALL_BYTES)
        account->has_been_large = true;
    return QD_OK;
}

static void refund(qd_account *account, size_t size)
{
    account->used -= size;
    account->memory->used -= size;
}

static void *allocate(size_t size)
{
    void *start = NULL;
    if (size < MAPPED_FROM)
        return posix_memalign(&start, 64, size) == 0 ? start : NULL;
    start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return NULL;
    if (size >= HUGE_PAGES_FROM)
        madvise(start, size, MADV_HUGEPAGE); /* One huge page saves 511 page faults. A refusal does no harm. */
    return start;
}

static void *take(void *state, size_t wanted, qd_error *err)
{
    qd_account *account = state;
    qd_memory *memory = account->memory;
    const size_t size = charged_size(qd_min_size(wanted, SIZE_MAX / 2));
    if (charge(account, size, err) != QD_OK)
        return NULL;

    void *start = size >= MAPPED_FROM ? reuse_idle(memory, size) : NULL;
    if (start)
        return start;
    while (memory->used + memory->idle > memory->budget && release_oldest(memory, INFINITY))
        continue;
    do
        start = allocate(size);
    while (!start && release_oldest(memory, INFINITY));
    if (!start) {
        refund(account, size);
        qd_set_error(err, QD_NO_MEMORY, NULL, "the system has no memory for %zu more bytes; send less at a time", size);
    }
    return start;
}

static void give_back(void *state, void *start, size_t wanted)
{
    qd_account *account = state;
    qd_memory *memory = account->memory;
    const size_t size = charged_size(wanted);
    const size_t most_idle = memory->budget / 2;
    if (size < MAPPED_FROM) {
        free(start);
    } else if (size > most_idle) {
        munmap(start, size);
    } else {
        while (memory->idle + size > most_idle && release_oldest(memory, INFINITY))
            continue;
        keep_idle(memory, start, size);
    }
    refund(account, size);
}

qd_allocator qd_account_allocator(qd_account *account)
{
    return (qd_allocator){take, give_back, account};
}

void qd_memory_release_idle(qd_memory *memory, double now)
{
    while (release_oldest(memory, now - QD_IDLE_BLOCK_SECONDS))
        continue;
}
