/* Whether a write should wait for the sweeper. A client that deletes something to make room expects its next write to
 * fit, but only the sweep frees the disk, or the quota that a failed upload has taken. So after a refusal for lack of
 * space, writes wait until the sweep has made room for a transaction, and not until it has ended. */
#ifndef QD_SERVER_STORE_TRANSACTIONS_SHORTAGE_H
#define QD_SERVER_STORE_TRANSACTIONS_SHORTAGE_H

#include "core/common.h"

/* What made a write fail with QD_FULL. */
typedef enum qd_limit { QD_LIMIT_DISK, QD_LIMIT_BYTES, QD_LIMIT_COUNT } qd_limit;

typedef struct qd_shortage {
    /* Until these times, the disk and the quota of bytes count as short. */
    _Atomic int64_t disk_until_ms, quota_until_ms;
    _Atomic int64_t disk_room;     /* The bytes freed since the disk was last full, less those written. */
    _Atomic int64_t refused_bytes; /* The size of the last write that the quota refused. */
} qd_shortage;

void qd_note_refusal(qd_shortage *shortage, qd_limit limit, int64_t bytes);

/* `quota_room` is what --max-stored has left. */
bool qd_lacks_room(const qd_shortage *shortage, int64_t quota_room);

/* Ends the waiting until the next refusal. */
void qd_forget_shortage(qd_shortage *shortage);

#endif
