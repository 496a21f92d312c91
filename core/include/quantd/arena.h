/* Results and scratch space come from an arena, and are released with it all at once. */
#ifndef QUANTD_ARENA_H
#define QUANTD_ARENA_H

#include <stddef.h>

#include "quantd/error.h"

/* Where an arena gets its blocks of memory. Supply your own to enforce a budget, or to reuse large buffers. */
typedef struct qd_allocator {
    /* Returns `size` bytes aligned to 64, or NULL after filling `err`. */
    void *(*take)(void *state, size_t size, qd_error *err);
    void (*give_back)(void *state, void *block, size_t size);
    void *state;
} qd_allocator;

typedef struct qd_arena qd_arena; /* Use from one thread at a time. */

/* Makes an empty arena, or returns NULL. `allocator` is copied; NULL means the C library's. */
QD_API qd_arena *qd_arena_new(const qd_allocator *allocator, qd_error *err);

/* Returns uninitialized room for `count` items of `size` bytes, or NULL if there is no memory or their product
 * overflows. The room is aligned to 16 bytes, and to 64 if it has 256 bytes or more. A count of 0 succeeds. */
QD_API void *qd_arena_alloc(qd_arena *arena, size_t count, size_t size, qd_error *err);

QD_API void qd_arena_free(qd_arena *arena); /* Accepts NULL. */

#endif
