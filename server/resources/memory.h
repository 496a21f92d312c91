/* The allocator behind every call's arena. It keeps all calls within one budget, --max-memory, and keeps large freed
 * blocks for the next call, which saves faulting their pages in again.
 *
 * The last eighth of the budget is reserved for small calls, so that large calls cannot starve them. A call may grow
 * from small to large only while the other calls use at most half of the budget. Otherwise request bodies could fill
 * the budget, and no call would have room for its result.
 *
 * A body's buffer is reserved whole, so that it is never copied. If the body then arrives slowly, the part that it has
 * not reached is returned to the budget, and is charged again as the bytes come. */
#ifndef QD_SERVER_RESOURCES_MEMORY_H
#define QD_SERVER_RESOURCES_MEMORY_H

#include <pthread.h>
#include <sys/queue.h>

#include "core/arena.h"

enum {
    QD_SMALL_CALL_BYTES = 512 << 10, /* A call counts as small while it uses no more than this. */
    QD_IDLE_BLOCK_SECONDS = 10,      /* The longest that a freed block is kept for reuse. */
    QD_MAX_IDLE_BLOCKS = 256,
};

typedef struct qd_idle_block {
    void *start;
    size_t size;
    double since;
} qd_idle_block;

/* Start from `{.budget = bytes, .lock = PTHREAD_MUTEX_INITIALIZER}`. All threads share it. */
typedef struct qd_memory {
    size_t budget;
    _Atomic size_t used;  /* The bytes that all calls together are using. */
    _Atomic size_t idle;  /* The bytes in `blocks`. They count against the budget until a call needs the room. */
    pthread_mutex_t lock; /* Guards `blocks`, changes to `idle`, and the uploads. */
    qd_idle_block blocks[QD_MAX_IDLE_BLOCKS]; /* Freed blocks that are kept for reuse, the oldest first. */
    size_t block_count;
    LIST_HEAD(, qd_account) uploads; /* The accounts that have an upload. */
} qd_memory;

/* A buffer that is being filled with a body. */
typedef struct qd_upload_buffer {
    uint8_t *start; /* NULL if the call has none. Only the call's own threads change this. */
    size_t size, filled;
    size_t returned; /* How much of its block is not charged at present. */
    double since;
} qd_upload_buffer;

/* One call's share of the budget. Start from `{.memory = memory}`. */
typedef struct qd_account {
    qd_memory *memory;
    bool is_exempt; /* Lets a small call exceed the budget, so that health checks and /metrics are always answered. */
    _Atomic bool has_been_large;
    _Atomic size_t used;
    qd_upload_buffer upload;
    LIST_ENTRY(qd_account) link;
} qd_account;

/* Returns an allocator that charges `account`, which must outlast every block. An allocation fails with QD_BUSY if
 * other calls are using the memory, and with QD_TOO_LARGE if this call would not fit even alone. */
qd_allocator qd_account_allocator(qd_account *account);

/* Call this before each write to a body's buffer of `size` bytes, which lies in a block of `account`, with the bytes
 * that will be `filled` after it. Fails with QD_BUSY if the room was returned, and other calls now use it. */
qd_status qd_account_fill(qd_account *account, uint8_t *buffer, size_t size, size_t filled, qd_error *err);

/* Returns to the budget what the slow uploads have not reached at `now`, a time from qd_seconds. */
void qd_memory_trim_uploads(qd_memory *memory, double now);

/* Returns to the system each block that has been idle for QD_IDLE_BLOCK_SECONDS at `now`, a time from qd_seconds.
 * With INFINITY for `now`, that is every idle block. */
void qd_memory_release_idle(qd_memory *memory, double now);

#endif
