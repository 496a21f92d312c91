/* The arena functions that quantd uses itself, beyond the public ones of quantd/arena.h. */
#ifndef QD_CORE_ARENA_H
#define QD_CORE_ARENA_H

#include "core/common.h"
#include "quantd/arena.h"

/* On failure, each of these fills `err` and returns NULL. */
void *qd_arena_zeroed(qd_arena *arena, size_t count, size_t size, qd_error *err);
void *qd_arena_copy(qd_arena *arena, const void *source, size_t count, size_t size, qd_error *err);
char *qd_arena_text(qd_arena *arena, const void *text, size_t length, qd_error *err); /* Appends a NUL. */
char *qd_arena_format(qd_arena *arena, qd_error *err, const char *format, ...) QD_PRINTF(3, 4);

/* Makes a separate arena on the same allocator, for scratch space that should be freed sooner, as in a loop. The caller
 * frees it. */
qd_arena *qd_arena_sibling(const qd_arena *arena, qd_error *err);

static inline void qd_arena_free_scoped(qd_arena *const *arena)
{
    qd_arena_free(*arena);
}

/* Frees a local arena when its variable goes out of scope, so that a function with scratch space can use QD_TRY. */
#define QD_SCOPED __attribute__((cleanup(qd_arena_free_scoped)))

/* Arranges for `release(resource)` to be called when the arena is freed. Such calls run in reverse order, before the
 * arena's memory goes. If this function fails, it calls `release` at once. */
qd_status qd_arena_defer(qd_arena *arena, void (*release)(void *resource), void *resource, qd_error *err);

/* A growable array of bytes. Start from `{.arena = arena}`. Growing moves `data`, and frees the old copy if it was
 * large enough to have a block of its own. */
typedef struct qd_buffer {
    qd_arena *arena;
    uint8_t *data;
    size_t size;
    size_t capacity;
} qd_buffer;

/* Makes room for `extra` bytes after `size`. The first reservation takes exactly that much, and each later growth at
 * least doubles the capacity. */
qd_status qd_buffer_reserve(qd_buffer *buffer, size_t extra, qd_error *err);
qd_status qd_buffer_append(qd_buffer *buffer, const void *bytes, size_t size, qd_error *err);

static inline qd_bytes qd_buffer_bytes(const qd_buffer *buffer)
{
    return (qd_bytes){buffer->data, buffer->size};
}

#endif
