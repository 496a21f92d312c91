#include "server/log_queue.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "api/clock.h"

enum { LAST_LINES_MILLISECONDS = 2000 };

struct qd_log_queue {
    int descriptor;
    pthread_t writer;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool is_stopping, has_stopped;
    _Atomic uint64_t dropped;
    /* Lines are added to `filling`, which is one of `buffers`, while the writer empties the other. */
    uint8_t *filling;
    size_t size;
    uint8_t buffers[2][QD_LOG_QUEUE_BYTES];
};

/* Each write is of whole lines and at most PIPE_BUF bytes, so other processes on the same pipe cannot split a line. */
static void write_lines(int descriptor, const uint8_t *text, size_t size)
{
    while (size > 0) {
        const size_t most = qd_min_size(size, PIPE_BUF);
        const uint8_t *last = memrchr(text, '\n', most);
        const ssize_t written = write(descriptor, text, last ? (size_t)(last - text) + 1 : most);
        if (written > 0) {
            text += written;
            size -= (size_t)written;
        } else if (written < 0 && errno == EAGAIN) {
            poll(&(struct pollfd){.fd = descriptor, .events = POLLOUT}, 1, -1);
        } else if (written == 0 || errno != EINTR) {
            return; /* A log that cannot be written is no reason to stop serving. */
        }
    }
}

static void *run_writer(void *state)
{
    qd_log_queue *queue = state;
    pthread_mutex_lock(&queue->lock);
    while (queue->size > 0 || !queue->is_stopping) {
        if (queue->size == 0) {
            pthread_cond_wait(&queue->changed, &queue->lock);
            continue;
        }
        const uint8_t *text = queue->filling;
        const size_t size = queue->size;
        queue->filling = queue->buffers[text == queue->buffers[0]];
        queue->size = 0;
        pthread_mutex_unlock(&queue->lock);
        write_lines(queue->descriptor, text, size);
        pthread_mutex_lock(&queue->lock);
    }
    queue->has_stopped = true;
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->lock);
    return NULL;
}

qd_log_queue *qd_log_queue_start(int descriptor, qd_error *err)
{
    qd_log_queue *queue = calloc(1, sizeof *queue);
    if (queue) {
        queue->descriptor = descriptor;
        queue->filling = queue->buffers[0];
        pthread_mutex_init(&queue->lock, NULL);
        pthread_cond_init(&queue->changed, NULL);
        if (pthread_create(&queue->writer, NULL, run_writer, queue) == 0)
            return queue;
    }
    free(queue);
    qd_set_error(err, QD_NO_MEMORY, NULL, "the system has no memory or no thread for the log");
    return NULL;
}

void qd_log_queue_add(qd_log_queue *queue, qd_bytes line)
{
    QD_HOLD(&queue->lock);
    if (line.size > QD_LOG_QUEUE_BYTES - queue->size) {
        queue->dropped++;
        return;
    }
    memcpy(queue->filling + queue->size, line.data, line.size);
    queue->size += line.size;
    pthread_cond_signal(&queue->changed);
}

uint64_t qd_log_queue_dropped(const qd_log_queue *queue)
{
    return queue ? queue->dropped : 0;
}

static bool wait_for_last_lines(qd_log_queue *queue)
{
    const struct timespec until = qd_deadline_after(LAST_LINES_MILLISECONDS);
    QD_HOLD(&queue->lock);
    queue->is_stopping = true;
    pthread_cond_signal(&queue->changed);
    while (!queue->has_stopped && pthread_cond_clockwait(&queue->changed, &queue->lock, CLOCK_MONOTONIC, &until) == 0)
        continue;
    return queue->has_stopped;
}

void qd_log_queue_stop(qd_log_queue *queue)
{
    if (!queue)
        return;
    if (!wait_for_last_lines(queue)) {
        pthread_detach(queue->writer);
        return;
    }
    pthread_join(queue->writer, NULL);
    pthread_cond_destroy(&queue->changed);
    pthread_mutex_destroy(&queue->lock);
    free(queue);
}
