/* The rest of the arena, for quantd's own code. */
#ifndef QD_CORE_ARENA_H
#define QD_CORE_ARENA_H

#include "core/common.h"
#include "quantd/arena.h"

/* Each returns NULL after filling `err`. */
void *qd_arena_zeroed(qd_arena *arena, size_t count, size_t size, qd_error *err);
void *qd_arena_copy(qd_arena *arena, const void *source, size_t count, size_t size, qd_error *err);
char *qd_arena_text(qd_arena *arena, const void *text, size_t length, qd_error *err); /* Adds the NUL. */
char *qd_arena_format(qd_arena *arena, qd_error *err, const char *format, ...) QD_PRINTF(3, 4);

/* A separate arena on the same allocator, for scratch space in a loop. The caller frees it. */
qd_arena *qd_arena_sibling(const qd_arena *arena, qd_error *err);

/* Has `release(resource)` called when the arena is freed, last first and while its memory is still valid.
 * On failure it is called at once. */
qd_status qd_arena_defer(qd_arena *arena, void (*release)(void *resource), void *resource, qd_error *err);

/* Bytes that grow at the end. Start from `{.arena = arena}`. Growing moves `data`, and gives a large old block back. */
typedef struct qd_buffer {
    qd_arena *arena;
    uint8_t *data;
    size_t size;
    size_t capacity;
} qd_buffer;

/* Makes room for `extra` bytes after `size`. The first reservation is exact; later ones at least double. */
qd_status qd_buffer_reserve(qd_buffer *buffer, size_t extra, qd_error *err);
qd_status qd_buffer_append(qd_buffer *buffer, const void *bytes, size_t size, qd_error *err);

static inline qd_bytes qd_buffer_bytes(const qd_buffer *buffer)
{
    return (qd_bytes){buffer->data, buffer->size};
}

#endif
