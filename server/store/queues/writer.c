#include "server/store/queues/writer.h"

#include <errno.h>
#include <unistd.h>

/* Takes the first job of the queue, or returns NULL. With `to_lead` any job will do, and an empty queue makes the
 * writer idle. Without it the job is to join a running group, so it is taken only if it is a QD_ACCESS_WRITE. */
static qd_txn_job *take_job(qd_writer *writer, bool to_lead)
{
    QD_HOLD(&writer->mutex);
    qd_txn_job *job = writer->first && (to_lead || writer->first->access == QD_ACCESS_WRITE) ? writer->first : NULL;
    if (job) {
        writer->first = job->next;
        job->next = NULL;
    }
    writer->is_busy = job || !to_lead;
    return job;
}

static qd_txn_job *take_follower(void *writer)
{
    return take_job(writer, false);
}

static void lead(qd_writer *writer, qd_txn_job *leader)
{
    qd_txn txn = {.context = writer->context, .connection = writer->connection};
    leader->status = qd_txn_begin(&txn, leader, leader->err);
    if (leader->status == QD_OK)
        qd_txn_run(&txn, leader, &(qd_followers){take_follower, writer});
}

static void *run_thread(void *state)
{
    qd_writer *writer = state;
    while (TEMP_FAILURE_RETRY(sem_wait(&writer->has_work)) == 0 && !writer->is_stopping) {
        for (qd_txn_job *leader = take_job(writer, true); leader; leader = take_job(writer, true)) {
            lead(writer, leader);
            /* The leader's caller wakes the followers, so this thread can start the next group at once. */
            sem_post(&leader->is_done);
        }
    }
    return NULL;
}

qd_status qd_writer_start(qd_writer *writer, qd_error *err)
{
    QD_TRY(qd_connect(writer->context->database, true, &writer->connection, err));
    sem_init(&writer->has_work, 0, 0);
    const int failure = pthread_create(&writer->thread, NULL, run_thread, writer);
    if (failure == 0)
        return QD_OK;
    qd_disconnect(&writer->connection);
    return qd_fail(err, QD_NO_MEMORY, NULL, "the store cannot start a thread: %s", strerror(failure));
}

void qd_writer_stop(qd_writer *writer)
{
    if (!writer->connection)
        return;
    writer->is_stopping = true;
    sem_post(&writer->has_work);
    pthread_join(writer->thread, NULL);
    sem_destroy(&writer->has_work);
    qd_disconnect(&writer->connection);
}

/* Queues `job` if the writer is busy. Otherwise marks the writer busy and returns false: the caller is the leader. */
static bool join_queue(qd_writer *writer, qd_txn_job *job)
{
    QD_HOLD(&writer->mutex);
    const bool must_wait = writer->is_busy;
    writer->is_busy = true;
    if (must_wait) {
        sem_init(&job->is_done, 0, 0);
        *(writer->first ? &writer->last->next : &writer->first) = job;
        writer->last = job;
    }
    return must_wait;
}

static void hand_over(qd_writer *writer)
{
    pthread_mutex_lock(&writer->mutex);
    const bool has_work = writer->is_busy = writer->first != NULL;
    pthread_mutex_unlock(&writer->mutex);
    if (has_work)
        sem_post(&writer->has_work);
}

static void wake_followers(qd_txn_job *followers)
{
    while (followers) {
        qd_txn_job *job = followers;
        followers = job->next; /* A job is on its caller's stack, so it must not be read after the caller is woken. */
        job->next = NULL;
        sem_post(&job->is_done);
    }
}

void qd_writer_run(qd_writer *writer, qd_txn_job *job)
{
    if (join_queue(writer, job)) {
        TEMP_FAILURE_RETRY(sem_wait(&job->is_done));
        sem_destroy(&job->is_done);
    } else {
        lead(writer, job);
        hand_over(writer);
    }
    wake_followers(job->next);
}
