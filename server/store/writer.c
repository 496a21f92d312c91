/* The single writer. It has no thread: the caller who finds it idle leads, running its own job and then those that
 * have queued up behind, under one commit. So a lone writer waits for nobody, and many share one flush of the disk. */
#include "server/store/internal.h"

enum { GROUP_JOBS = 64, GROUP_BYTES = 2 << 20 };

/* A removal stays apart, where a write that fills the disk cannot take it down. */
static bool can_share(const qd_job *job)
{
    return job->access == QD_ACCESS_WRITE && !job->is_background;
}

static qd_job *take_follower(qd_writer *writer)
{
    pthread_mutex_lock(&writer->mutex);
    qd_job *job = writer->first && can_share(writer->first) ? writer->first : NULL;
    if (job) {
        writer->first = job->next;
        job->next = NULL;
    }
    pthread_mutex_unlock(&writer->mutex);
    return job;
}

static qd_status control(qd_txn *txn, const char *text, qd_error *err)
{
    return txn->store->database->driver->run(txn->connection, &(qd_statement){.text = text}, err);
}

/* Fails only if the whole transaction is lost, as it can be on a full disk. */
static qd_status run_in_savepoint(qd_txn *txn, qd_job *job, qd_error *err)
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
static qd_status run_followers(qd_txn *txn, qd_job *leader, qd_error *err)
{
    qd_job *last = leader;
    for (int count = 1; count < GROUP_JOBS && txn->sent_bytes < GROUP_BYTES; count++) {
        last->next = take_follower(&txn->store->writer);
        if (!last->next)
            break;
        last = last->next;
        QD_TRY(run_in_savepoint(txn, last, err));
    }
    return QD_OK;
}

static void run_group(qd_txn *txn, qd_job *leader)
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
    for (qd_job *job = leader; job; job = job->next) {
        job->status = qd_failure(&failure);
        *job->err = failure;
    }
}

static void lead(qd_store *store, qd_job *leader)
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

/* Returns once `job` has been run by another, or is to lead. */
static void wait_in_queue(qd_writer *writer, qd_job *job)
{
    pthread_mutex_lock(&writer->mutex);
    const bool must_wait = writer->has_leader;
    writer->has_leader = true;
    if (must_wait) {
        sem_init(&job->turn, 0, 0);
        *(writer->first ? &writer->last->next : &writer->first) = job;
        writer->last = job;
    }
    pthread_mutex_unlock(&writer->mutex);
    if (!must_wait)
        return;
    while (sem_wait(&job->turn) != 0) /* A signal has interrupted it. */
        continue;
    sem_destroy(&job->turn);
}

/* Wakes the heir first, so that the disk is never idle, and all outside the lock, so that none wakes only to wait. */
static void hand_over(qd_writer *writer, qd_job *followers)
{
    pthread_mutex_lock(&writer->mutex);
    qd_job *heir = writer->first;
    writer->has_leader = heir != NULL;
    if (heir) {
        writer->first = heir->next;
        heir->next = NULL;
    }
    pthread_mutex_unlock(&writer->mutex);
    if (heir)
        sem_post(&heir->turn);
    while (followers) {
        qd_job *job = followers;
        followers = job->next; /* A job is gone once it is woken. */
        job->is_done = true;
        sem_post(&job->turn);
    }
}

void qd_writer_run(qd_store *store, qd_job *job)
{
    wait_in_queue(&store->writer, job);
    if (job->is_done)
        return;
    lead(store, job);
    hand_over(&store->writer, job->next);
}
