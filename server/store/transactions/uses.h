/* When each session was last read. A read postpones its session's expiry, but must neither wait for the writer nor fail
 * on a full disk. So a read notes its time here, in memory, and the sweeper saves the notes to the database. */
#ifndef QD_SERVER_STORE_TRANSACTIONS_USES_H
#define QD_SERVER_STORE_TRANSACTIONS_USES_H

#include <pthread.h>

#include "core/common.h"

typedef struct qd_use {
    int64_t session; /* The id of the session's row. */
    int64_t used_ms;
} qd_use;

typedef struct qd_uses {
    pthread_mutex_t mutex;
    size_t count;
    qd_use items[1 << 16]; /* Sorted by session. The pages past `count` take no memory until they are written. */
} qd_uses;

/* If the list is full, the note is dropped, and the session expires as if it had not been read. */
void qd_note_use(qd_uses *uses, qd_use use);

/* Returns the time of the session's note, or 0 if it has none. */
int64_t qd_noted_use(qd_uses *uses, int64_t session);

/* Copies up to `capacity` notes, of the sessions whose ids are above `after`, and returns how many it copied. */
size_t qd_copy_uses(qd_uses *uses, int64_t after, qd_use *out, size_t capacity);

/* Removes the notes that have been saved, except those that a later read has updated since they were copied. */
void qd_forget_uses(qd_uses *uses, const qd_use *saved, size_t count);

#endif
