#include "server/store/queues/session_queue.h"

#include <errno.h>

#include "api/clock.h"

enum { WAIT_MS = 20000 };

typedef enum job_stage { WAITING, LEADING, FOLLOWING, ENDED } job_stage;

/* This lies on the stack of the job's caller. The queue's mutex guards it. */
typedef struct qd_queued_job {
    qd_session_queue *queue;
    qd_txn_job *job;
    uint64_t arrival;
    job_stage stage;
    pthread_cond_t has_moved;
    TAILQ_ENTRY(qd_queued_job) link;
} queued_job;

/* The first job that is at `stage` in the same session as `own`, or NULL. */
static queued_job *first_of_session(const queued_job *own, job_stage stage)
{
    queued_job *other = TAILQ_FIRST(&own->queue->jobs);
    while (other && (other->stage != stage || strcmp(other->job->session, own->job->session) != 0))
        other = TAILQ_NEXT(other, link);
    return other;
}

static void move(queued_job *entry, job_stage stage)
{
    entry->stage = stage;
    if (stage == ENDED) {
        TAILQ_REMOVE(&entry->queue->jobs, entry, link);
        entry->queue->pool->context->stats.queued_writes--;
    }
    pthread_cond_signal(&entry->has_moved);
}

static qd_txn_job *take_follower(void *state)
{
    const queued_job *leader = state;
    QD_HOLD(&leader->queue->mutex);
    queued_job *next = first_of_session(leader, WAITING);
    if (!next || next->job->access != QD_ACCESS_WRITE)
        return NULL;
    next->stage = FOLLOWING;
    return next->job;
}

/* Returns true once the job is to lead, and false once it has its results. `*arrivals` gets the queue's count. */
static bool await_turn(queued_job *own, uint64_t *arrivals)
{
    qd_session_queue *queue = own->queue;
    const int64_t start_us = qd_clock_us(CLOCK_MONOTONIC);
    const struct timespec deadline = qd_deadline_after(WAIT_MS);
    QD_HOLD(&queue->mutex);
    own->arrival = ++queue->arrivals;
    own->stage = first_of_session(own, LEADING) ? WAITING : LEADING;
    TAILQ_INSERT_TAIL(&queue->jobs, own, link);
    queue->pool->context->stats.queued_writes++;
    while (own->stage == WAITING) {
        if (pthread_cond_clockwait(&own->has_moved, &queue->mutex, CLOCK_MONOTONIC, &deadline) == ETIMEDOUT &&
            own->stage == WAITING) {
            own->job->status =
                qd_fail(own->job->err, QD_BUSY, NULL,
                        "other calls have kept the session busy for %d seconds; try again", WAIT_MS / 1000);
            move(own, ENDED);
        }
    }
    while (own->stage == FOLLOWING)
        pthread_cond_wait(&own->has_moved, &queue->mutex);
    queue->pool->context->stats.queue_wait_us += (uint64_t)(qd_clock_us(CLOCK_MONOTONIC) - start_us);
    *arrivals = queue->arrivals;
    return own->stage == LEADING;
}

/* Ends the leader and its followers, and lets the session's next job lead. The jobs up to `last_failed_arrival` fail
 * as the leader did. */
static void hand_over(queued_job *leader, uint64_t last_failed_arrival)
{
    QD_HOLD(&leader->queue->mutex);
    move(leader, ENDED);
    queued_job *next = NULL;
    while ((next = first_of_session(leader, FOLLOWING)))
        move(next, ENDED);
    while ((next = first_of_session(leader, WAITING)) && next->arrival <= last_failed_arrival) {
        next->job->status = leader->job->status;
        *next->job->err = *leader->job->err;
        move(next, ENDED);
    }
    if (next)
        move(next, LEADING);
}

void qd_session_queue_run(qd_session_queue *queue, qd_txn_job *job)
{
    queued_job own = {queue, job, .has_moved = PTHREAD_COND_INITIALIZER};
    uint64_t arrivals = 0;
    if (await_turn(&own, &arrivals)) {
        const bool has_begun = qd_connection_pool_run(queue->pool, job, &(qd_followers){take_follower, &own});
        /* If the database is out of reach, the jobs that have waited through this attempt are spared their own. Each
         * could take seconds, one after another. */
        hand_over(&own, has_begun ? 0 : arrivals);
    }
    pthread_cond_destroy(&own.has_moved);
}
