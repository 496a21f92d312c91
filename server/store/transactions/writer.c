#include "server/store/transactions/writer.h"

#include "server/store/thread.h"

/* A group takes no more followers once it has this many jobs, or has written this many bytes. */
enum { GROUP_JOBS = 64, GROUP_BYTES = 2 << 20 };

/* A removal gets a commit of its own, because a write in the same commit could fill the disk and fail them both. */
static bool can_share(const qd_txn_job *job)
{
    return job->access == QD_ACCESS_WRITE && !job->is_background;
}

/* The caller has locked the mutex, and the queue is not empty. */
static qd_txn_job *take_first(qd_writer *writer)
{
    qd_txn_job *job = writer->first;
    writer->first = job->next;
    job->next = NULL;
    return job;
}

static qd_txn_job *take_follower(qd_writer *writer)
{
    pthread_mutex_lock(&writer->mutex);
    qd_txn_job *job = writer->first && can_share(writer->first) ? take_first(writer) : NULL;
    pthread_mutex_unlock(&writer->mutex);
    return job;
}

static qd_status control(qd_txn *txn, const char *text, qd_error *err)
{
    return txn->context->database->driver->run(txn->connection, &(qd_statement){.text = text}, err);
}

/* The job's own failure goes in `job->status`. This function fails only if SQLite has aborted the whole transaction, as
 * it may on a full disk. */
static qd_status run_in_savepoint(qd_txn *txn, qd_txn_job *job, qd_error *err)
{
    QD_TRY(control(txn, "SAVEPOINT job", err));
    qd_txn_run(txn, job);
    if (job->status != QD_OK && control(txn, "ROLLBACK TO job", err) != QD_OK) {
        if (txn->is_broken)
            *err = txn->breakage;
        return qd_failure(err);
    }
    txn->is_broken = false;
    return control(txn, "RELEASE job", err);
}

/* Runs waiting jobs in the leader's transaction, and links them into a list that starts at `leader->next`. */
static qd_status run_followers(qd_writer *writer, qd_txn *txn, qd_txn_job *leader, qd_error *err)
{
    qd_txn_job *last = leader;
    for (int count = 1; count < GROUP_JOBS && txn->sent_bytes < GROUP_BYTES; count++) {
        last->next = take_follower(writer);
        if (!last->next)
            break;
        last = last->next;
        QD_TRY(run_in_savepoint(txn, last, err));
    }
    return QD_OK;
}

static void run_group(qd_writer *writer, qd_txn *txn, qd_txn_job *leader)
{
    /* The leader needs no savepoint: if it fails, nothing else has run, and the whole transaction is rolled back. */
    qd_txn_run(txn, leader);
    qd_error failure;
    if (leader->status != QD_OK || run_followers(writer, txn, leader, &failure) != QD_OK)
        txn->context->database->driver->roll_back(txn->connection);
    else if (qd_txn_commit(txn, &failure) == QD_OK)
        return;
    if (leader->status != QD_OK)
        return;
    /* The transaction is lost, so every job gets its error. That includes jobs that had already been refused, because a
     * refusal may have depended on an earlier job's write, which is now undone. */
    for (qd_txn_job *job = leader; job; job = job->next) {
        job->status = qd_failure(&failure);
        *job->err = failure;
    }
}

static void lead(qd_writer *writer, qd_txn_job *leader)
{
    qd_txn txn = {.context = writer->context, .connection = writer->connection};
    leader->status = qd_txn_begin(&txn, leader, leader->err);
    if (leader->status != QD_OK)
        return;
    if (can_share(leader))
        run_group(writer, &txn, leader);
    else
        qd_txn_run_and_end(&txn, leader);
}

static void wait_for(sem_t *semaphore)
{
    while (sem_wait(semaphore) != 0) /* A signal has interrupted the wait. */
        continue;
}

/* Takes the next job. If the queue is empty, marks the writer idle and returns NULL. */
static qd_txn_job *take_leader(qd_writer *writer)
{
    pthread_mutex_lock(&writer->mutex);
    qd_txn_job *job = writer->first ? take_first(writer) : NULL;
    writer->is_busy = job != NULL;
    pthread_mutex_unlock(&writer->mutex);
    return job;
}

static void *run_thread(void *state)
{
    qd_writer *writer = state;
    for (wait_for(&writer->has_work); !writer->is_stopping; wait_for(&writer->has_work)) {
        for (qd_txn_job *leader = take_leader(writer); leader; leader = take_leader(writer)) {
            lead(writer, leader);
            /* The leader's caller wakes the followers, so this thread can start the next group at once. */
            sem_post(&leader->is_done);
        }
    }
    return NULL;
}

qd_status qd_writer_start(qd_writer *writer, qd_error *err)
{
    qd_database *database = writer->context->database;
    QD_TRY(database->driver->connect(database, true, &writer->connection, err));
    sem_init(&writer->has_work, 0, 0);
    QD_TRY(qd_start_store_thread(run_thread, writer, &writer->thread, err));
    writer->has_thread = true;
    return QD_OK;
}

void qd_writer_stop(qd_writer *writer)
{
    if (writer->has_thread) {
        writer->is_stopping = true;
        sem_post(&writer->has_work);
        pthread_join(writer->thread, NULL);
        sem_destroy(&writer->has_work);
    }
    if (writer->connection)
        writer->context->database->driver->disconnect(writer->connection);
}

/* Queues `job` if the writer is busy. Otherwise marks the writer busy and returns false: the caller is the leader. */
static bool join_queue(qd_writer *writer, qd_txn_job *job)
{
    pthread_mutex_lock(&writer->mutex);
    const bool must_wait = writer->is_busy;
    writer->is_busy = true;
    if (must_wait) {
        sem_init(&job->is_done, 0, 0);
        *(writer->first ? &writer->last->next : &writer->first) = job;
        writer->last = job;
    }
    pthread_mutex_unlock(&writer->mutex);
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
        wait_for(&job->is_done);
        sem_destroy(&job->is_done);
    } else {
        lead(writer, job);
        hand_over(writer);
    }
    wake_followers(job->next);
}
