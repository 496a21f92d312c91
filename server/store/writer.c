/* The single writer. The caller who finds it idle leads, running its own job and then those that have queued up behind,
 * under one commit. So a lone writer waits for nobody, and many share one flush of the disk. What queues up during that
 * commit is left to the writer's thread, which goes from one group to the next with no sleep and a warm cache. */
#include "server/store/internal.h"

enum { GROUP_JOBS = 64, GROUP_BYTES = 2 << 20 };

/* A removal stays apart, where a write that fills the disk cannot take it down. */
static bool can_share(const qd_txn_job *job)
{
    return job->access == QD_ACCESS_WRITE && !job->is_background;
}

/* Under the lock, of a queue that is not empty. */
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
    return txn->store->database->driver->run(txn->connection, &(qd_statement){.text = text}, err);
}

/* Fails only if the whole transaction is lost, as it can be on a full disk. */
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

/* Chains the jobs that it takes behind `leader`. */
static qd_status run_followers(qd_txn *txn, qd_txn_job *leader, qd_error *err)
{
    qd_txn_job *last = leader;
    for (int count = 1; count < GROUP_JOBS && txn->sent_bytes < GROUP_BYTES; count++) {
        last->next = take_follower(&txn->store->writer);
        if (!last->next)
            break;
        last = last->next;
        QD_TRY(run_in_savepoint(txn, last, err));
    }
    return QD_OK;
}

static void run_group(qd_txn *txn, qd_txn_job *leader)
{
    /* The first job needs no savepoint: to undo it is to undo everything. */
    qd_txn_run(txn, leader);
    qd_error failure;
    if (leader->status != QD_OK || run_followers(txn, leader, &failure) != QD_OK)
        txn->store->database->driver->roll_back(txn->connection);
    else if (qd_txn_commit(txn, &failure) == QD_OK)
        return;
    if (leader->status != QD_OK)
        return;
    /* Refusals are replaced too, since they may rest on what an earlier job wrote. */
    for (qd_txn_job *job = leader; job; job = job->next) {
        job->status = qd_failure(&failure);
        *job->err = failure;
    }
}

static void lead(qd_store *store, qd_txn_job *leader)
{
    qd_txn txn = {.store = store, .connection = store->writer.connection};
    if (leader->access != QD_ACCESS_DIRECT) {
        leader->status = qd_txn_begin(&txn, leader, leader->err);
        if (leader->status != QD_OK)
            return;
    }
    if (can_share(leader))
        run_group(&txn, leader);
    else
        qd_txn_run_alone(&txn, leader);
}

static void wait_for(sem_t *semaphore)
{
    while (sem_wait(semaphore) != 0) /* A signal has interrupted it. */
        continue;
}

/* NULL, with the writer idle, if the queue is empty. */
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
    qd_store *store = state;
    qd_writer *writer = &store->writer;
    for (wait_for(&writer->has_work); !writer->is_stopping; wait_for(&writer->has_work)) {
        for (qd_txn_job *leader = take_leader(writer); leader; leader = take_leader(writer)) {
            lead(store, leader);
            sem_post(&leader->is_done); /* Its caller wakes the others, while the disk is kept busy. */
        }
    }
    return NULL;
}

qd_status qd_writer_start(qd_store *store, qd_error *err)
{
    sem_init(&store->writer.has_work, 0, 0);
    QD_TRY(qd_start_store_thread(store, run_thread, &store->writer.thread, err));
    store->writer.is_running = true;
    return QD_OK;
}

void qd_writer_stop(qd_store *store)
{
    qd_writer *writer = &store->writer;
    if (!writer->is_running)
        return;
    writer->is_stopping = true;
    sem_post(&writer->has_work);
    pthread_join(writer->thread, NULL);
    sem_destroy(&writer->has_work);
}

/* False if the writer was idle, and is now the caller's. */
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
        followers = job->next; /* A job is gone once it is woken. */
        job->next = NULL;
        sem_post(&job->is_done);
    }
}

void qd_writer_run(qd_store *store, qd_txn_job *job)
{
    if (join_queue(&store->writer, job)) {
        wait_for(&job->is_done);
        sem_destroy(&job->is_done);
    } else {
        lead(store, job);
        hand_over(&store->writer);
    }
    wake_followers(job->next);
}
