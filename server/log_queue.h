/* Passes the log's lines to a thread that writes them, so that a reader who stops reading holds up only that thread.
 * Lines that do not fit in the queue are dropped, and counted. */
#ifndef QD_SERVER_LOG_QUEUE_H
#define QD_SERVER_LOG_QUEUE_H

#include "core/common.h"

enum { QD_LOG_QUEUE_BYTES = 1 << 20 };

typedef struct qd_log_queue qd_log_queue; /* All threads may share it. */

/* Returns NULL, after filling `err`, if there is no memory or no thread. */
qd_log_queue *qd_log_queue_start(int descriptor, qd_error *err);

void qd_log_queue_add(qd_log_queue *queue, qd_bytes line);
uint64_t qd_log_queue_dropped(const qd_log_queue *queue); /* Accepts NULL. */

/* Writes what is left, waiting up to two seconds for the reader, and frees the queue. Call it only just before the
 * process exits: if the reader has stalled, the thread is left behind. Accepts NULL. */
void qd_log_queue_stop(qd_log_queue *queue);

#endif
