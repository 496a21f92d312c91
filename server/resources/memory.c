#include "server/resources/memory.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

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

static void release_idle_past_budget(qd_memory *memory)
{
    while (memory->used + memory->idle > memory->budget && release_oldest(memory, INFINITY))
        continue;
}

/* Charging a slow upload only for what has arrived. */

/* An upload is slow if, at its rate so far, the rest will take longer than this. */
static const double slow_seconds = 1;
static const double seconds_to_judge_rate = 0.1;

/* A slow upload is charged this far ahead, since a write may make a whole huge page resident. */
enum { UPLOAD_STEP = 2 << 20 };

static size_t unneeded_bytes(const qd_upload_buffer *upload, size_t filled)
{
    const size_t needed = (filled / UPLOAD_STEP + 1) * UPLOAD_STEP;
    return needed < upload->size ? charged_size(upload->size) - needed : 0;
}

static qd_status fill_locked(qd_account *account, uint8_t *buffer, size_t size, size_t filled, qd_error *err)
{
    qd_upload_buffer *upload = &account->upload;
    if (!upload->start) {
        *upload = (qd_upload_buffer){.start = buffer, .size = size, .since = qd_seconds()};
        LIST_INSERT_HEAD(&account->memory->uploads, account, link);
    }
    const size_t unneeded = unneeded_bytes(upload, filled);
    if (upload->returned > unneeded) {
        QD_TRY(charge(account, upload->returned - unneeded, err));
        upload->returned = unneeded;
    }
    upload->filled = filled;
    return QD_OK;
}

qd_status qd_account_fill(qd_account *account, uint8_t *buffer, size_t size, size_t filled, qd_error *err)
{
    if (size <= UPLOAD_STEP)
        return QD_OK;
    pthread_mutex_lock(&account->memory->lock);
    const qd_status status = fill_locked(account, buffer, size, filled, err);
    pthread_mutex_unlock(&account->memory->lock);
    release_idle_past_budget(account->memory);
    return status;
}

static bool is_slow(const qd_upload_buffer *upload, double now)
{
    const double seconds = now - upload->since;
    return seconds >= seconds_to_judge_rate &&
           (double)(upload->size - upload->filled) * seconds > (double)upload->filled * slow_seconds;
}

/* A block that an earlier call used is resident, so its pages must go along with their charge. */
static void drop_unfilled_pages(const qd_upload_buffer *upload)
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    const size_t first = upload->filled + -(uintptr_t)(upload->start + upload->filled) % page;
    if (first < upload->size)
        madvise(upload->start + first, (upload->size - first) / page * page, MADV_DONTNEED);
}

void qd_memory_trim_uploads(qd_memory *memory, double now)
{
    QD_HOLD(&memory->lock);
    for (qd_account *account = LIST_FIRST(&memory->uploads); account; account = LIST_NEXT(account, link)) {
        qd_upload_buffer *upload = &account->upload;
        const size_t unneeded = unneeded_bytes(upload, upload->filled);
        if (unneeded <= upload->returned || !is_slow(upload, now))
            continue;
        drop_unfilled_pages(upload);
        refund(account, unneeded - upload->returned);
        upload->returned = unneeded;
    }
}

/* Forgets the account's upload if it lies in this block. Returns how much of the block is not charged. */
static size_t end_upload(qd_account *account, const void *start, size_t size)
{
    qd_upload_buffer *upload = &account->upload;
    if (!upload->start || (uintptr_t)upload->start - (uintptr_t)start >= size)
        return 0;
    QD_HOLD(&account->memory->lock);
    LIST_REMOVE(account, link);
    upload->start = NULL;
    return upload->returned;
}

/* The allocator. */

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
    release_idle_past_budget(memory);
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
    const size_t returned = end_upload(account, start, size);
    if (size < MAPPED_FROM) {
        free(start);
    } else if (size > most_idle || returned > 0) {
        munmap(start, size);
    } else {
        while (memory->idle + size > most_idle && release_oldest(memory, INFINITY))
            continue;
        keep_idle(memory, start, size);
    }
    refund(account, size - returned);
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
