#include "core/arena.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

enum {
    BLOCK_ALIGNMENT = 64,
    SMALL_ALIGNMENT = 16,
    ALIGNED_FROM = 256,
    SHARED_BLOCK_SIZE = 32768,
    /* A shared block holds many small allocations. After this many such blocks, an arena switches to larger ones. The
     * daemon's allocator keeps large blocks for the next call, whereas malloc would return the many small ones to the
     * system. */
    SMALL_SHARED_BLOCKS = 16,
    LARGE_SHARED_BLOCK_SIZE = (256 << 10) - BLOCK_ALIGNMENT,
};

/* Allocations up to this size are carved from a shared block. Under AddressSanitizer each allocation gets its own
 * block, so that every overrun is detected, and the fault tests can fail every allocation. */
#ifdef QD_SEPARATE_ALLOCATIONS
#define LARGEST_SHARED 0
#else
#define LARGEST_SHARED (SHARED_BLOCK_SIZE / 4)
#endif

/* The header of a block. It lies in the first BLOCK_ALIGNMENT bytes, and the usable memory follows. */
typedef struct block {
    LIST_ENTRY(block) link;
    size_t size;
} block;

typedef struct deferred {
    struct deferred *next;
    void (*release)(void *resource);
    void *resource;
} deferred;

struct qd_arena {
    qd_allocator allocator;
    LIST_HEAD(, block) blocks;
    deferred *deferred;
    uint8_t *shared; /* The shared block that small allocations are taken from, or NULL. */
    size_t shared_size, shared_used;
    size_t shared_blocks; /* How many shared blocks have been allocated. */
};

static void *take_from_libc(void *state, size_t size, qd_error *err)
{
    (void)state;
    void *memory = NULL;
    if (posix_memalign(&memory, BLOCK_ALIGNMENT, size) == 0)
        return memory;
    qd_set_error(err, QD_NO_MEMORY, NULL, "there is no memory for %zu more bytes; send less at a time", size);
    return NULL;
}

static void give_back_to_libc(void *state, void *memory, size_t size)
{
    (void)state;
    (void)size;
    free(memory);
}

qd_arena *qd_arena_new(const qd_allocator *allocator, qd_error *err)
{
    const qd_allocator source = allocator ? *allocator : (qd_allocator){take_from_libc, give_back_to_libc, NULL};
    qd_arena *arena = source.take(source.state, sizeof *arena, err);
    if (arena)
        *arena = (qd_arena){.allocator = source};
    return arena;
}

qd_arena *qd_arena_sibling(const qd_arena *arena, qd_error *err)
{
    return qd_arena_new(&arena->allocator, err);
}

static uint8_t *add_block(qd_arena *arena, size_t size, qd_error *err)
{
    block *added = arena->allocator.take(arena->allocator.state, size + BLOCK_ALIGNMENT, err);
    if (!added)
        return NULL;
    added->size = size + BLOCK_ALIGNMENT;
    LIST_INSERT_HEAD(&arena->blocks, added, link);
    return (uint8_t *)added + BLOCK_ALIGNMENT;
}

static void remove_block(qd_arena *arena, block *removed)
{
    LIST_REMOVE(removed, link);
    arena->allocator.give_back(arena->allocator.state, removed, removed->size);
}

void *qd_arena_alloc(qd_arena *arena, size_t count, size_t size, qd_error *err)
{
    size_t bytes = 0;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 4) {
        qd_set_error(err, QD_TOO_LARGE, NULL, "%zu items of %zu bytes cannot fit in memory; send less", count, size);
        return NULL;
    }
    if (bytes > LARGEST_SHARED || LARGEST_SHARED == 0)
        return add_block(arena, bytes, err);

    const size_t alignment = bytes >= ALIGNED_FROM ? BLOCK_ALIGNMENT : SMALL_ALIGNMENT;
    size_t start = (arena->shared_used + alignment - 1) & ~(alignment - 1);
    if (!arena->shared || start + bytes > arena->shared_size) {
        const size_t fresh_size =
            arena->shared_blocks < SMALL_SHARED_BLOCKS ? SHARED_BLOCK_SIZE : LARGE_SHARED_BLOCK_SIZE;
        uint8_t *fresh = add_block(arena, fresh_size, err);
        if (!fresh)
            return NULL;
        arena->shared = fresh;
        arena->shared_size = fresh_size;
        arena->shared_blocks++;
        start = 0;
    }
    arena->shared_used = start + bytes;
    return arena->shared + start;
}

void *qd_arena_zeroed(qd_arena *arena, size_t count, size_t size, qd_error *err)
{
    void *memory = qd_arena_alloc(arena, count, size, err);
    return memory ? memset(memory, 0, count * size) : NULL;
}

void *qd_arena_copy(qd_arena *arena, const void *source, size_t count, size_t size, qd_error *err)
{
    void *memory = qd_arena_alloc(arena, count, size, err);
    return memory && count > 0 ? memcpy(memory, source, count * size) : memory;
}

char *qd_arena_text(qd_arena *arena, const void *text, size_t length, qd_error *err)
{
    char *copy = qd_arena_alloc(arena, length + 1, 1, err);
    if (!copy)
        return NULL;
    if (length > 0)
        memcpy(copy, text, length);
    copy[length] = '\0';
    return copy;
}

char *qd_arena_format(qd_arena *arena, qd_error *err, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    const size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);

    char *text = qd_arena_alloc(arena, size, 1, err);
    if (!text)
        return NULL;
    va_start(arguments, format);
    vsnprintf(text, size, format, arguments);
    va_end(arguments);
    return text;
}

qd_status qd_arena_defer(qd_arena *arena, void (*release)(void *resource), void *resource, qd_error *err)
{
    deferred *entry = qd_arena_alloc(arena, 1, sizeof *entry, err);
    if (!entry) {
        release(resource);
        return qd_failure(err);
    }
    *entry = (deferred){arena->deferred, release, resource};
    arena->deferred = entry;
    return QD_OK;
}

void qd_arena_free(qd_arena *arena)
{
    if (!arena)
        return;
    for (const deferred *entry = arena->deferred; entry; entry = entry->next)
        entry->release(entry->resource);
    while (!LIST_EMPTY(&arena->blocks))
        remove_block(arena, LIST_FIRST(&arena->blocks));
    arena->allocator.give_back(arena->allocator.state, arena, sizeof *arena);
}

qd_status qd_buffer_reserve(qd_buffer *buffer, size_t extra, qd_error *err)
{
    if (buffer->data && extra <= buffer->capacity - buffer->size)
        return QD_OK;
    size_t needed = 0;
    if (__builtin_add_overflow(buffer->size, extra, &needed))
        return qd_fail(err, QD_TOO_LARGE, NULL, "%zu more bytes cannot fit in memory; send less", extra);

    const size_t capacity = qd_max_size(needed, buffer->capacity * 2);
    uint8_t *grown = QD_TRY_NEW(qd_arena_alloc(buffer->arena, capacity, 1, err));
    if (buffer->data) {
        memcpy(grown, buffer->data, buffer->size);
        if (buffer->capacity > LARGEST_SHARED)
            remove_block(buffer->arena, (block *)(void *)(buffer->data - BLOCK_ALIGNMENT));
    }
    buffer->data = grown;
    buffer->capacity = capacity;
    return QD_OK;
}

qd_status qd_buffer_append(qd_buffer *buffer, const void *bytes, size_t size, qd_error *err)
{
    QD_TRY(qd_buffer_reserve(buffer, size, err));
    if (size > 0)
        memcpy(buffer->data + buffer->size, bytes, size);
    buffer->size += size;
    return QD_OK;
}
