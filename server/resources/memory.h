/* The memory behind every call's arena: one budget for all, and large blocks kept for the next call.
 *
 * An eighth of the budget is only for small calls, so large ones cannot starve them. And a call may become large only
 * while the others hold at most half: if bodies could fill the budget, none would find room for its result. */
#ifndef QD_SERVER_RESOURCES_MEMORY_H
#define QD_SERVER_RESOURCES_MEMORY_H

#include "core/arena.h"

typedef struct qd_memory qd_memory; /* Shared by all threads. */

enum {
    QD_SMALL_CALL_BYTES = 512 << 10, /* A call is small while it holds no more than this. */
    QD_IDLE_BLOCK_SECONDS = 10,      /* How long an unused block is kept. */
};

/* What one call holds. Start from `{.memory = memory}`. */
typedef struct qd_account {
    qd_memory *memory;
    bool is_exempt; /* While it is small, it is served even past the budget: a health check, or /metrics. */
    _Atomic bool has_been_large;
    _Atomic size_t held;
} qd_account;

qd_memory *qd_memory_new(size_t budget, qd_error *err);
void qd_memory_free(qd_memory *memory); /* Accepts NULL. */

/* Fails with QD_BUSY while other calls hold too much, and with QD_TOO_LARGE if this one alone would.
 * `account` must outlast every block. */
qd_allocator qd_account_allocator(qd_account *account);

/* Returns to the system the blocks that were long unused at `now`, a time from qd_seconds. */
void qd_memory_release_idle(qd_memory *memory, double now);

typedef struct qd_memory_stats {
    size_t budget;
    size_t held; /* By calls. */
    size_t idle; /* Kept for reuse. It counts against the budget, and is dropped when a call needs the room. */
} qd_memory_stats;

qd_memory_stats qd_memory_get_stats(qd_memory *memory);

#endif
