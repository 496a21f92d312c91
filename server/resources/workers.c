#include "server/resources/workers.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

/* The tasks of one call to run(). The struct is on that caller's stack, so run() must not return while a worker is
 * still using it. */
typedef struct job {
    TAILQ_ENTRY(job) link;
    void (*task)(void *argument, size_t index);
    void *argument;
    size_t count;
    _Atomic size_t claimed;
    size_t active_workers;
    pthread_cond_t all_left;
} job;

typedef struct worker_pool {
    qd_workers workers;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    TAILQ_HEAD(, job) jobs; /* The oldest first. */
    bool is_stopping;
    size_t started;
    pthread_t threads[];
} worker_pool;

static void work_on(job *current)
{
    for (size_t index = current->claimed++; index < current->count; index = current->claimed++)
        current->task(current->argument, index);
}

static job *find_unclaimed(const worker_pool *pool)
{
    job *found = TAILQ_FIRST(&pool->jobs);
    while (found && found->claimed >= found->count)
        found = TAILQ_NEXT(found, link);
    return found;
}

static void *run_worker(void *state)
{
    worker_pool *pool = state;
    pthread_mutex_lock(&pool->lock);
    while (!pool->is_stopping) {
        job *current = find_unclaimed(pool);
        if (!current) {
            pthread_cond_wait(&pool->wake, &pool->lock);
            continue;
        }
        current->active_workers++;
        pthread_mutex_unlock(&pool->lock);
        work_on(current);
        pthread_mutex_lock(&pool->lock);
        if (--current->active_workers == 0)
            pthread_cond_signal(&current->all_left);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

static void run(void *state, size_t count, void (*task)(void *argument, size_t index), void *argument)
{
    worker_pool *pool = state;
    job own = {.task = task, .argument = argument, .count = count, .all_left = PTHREAD_COND_INITIALIZER};
    pthread_mutex_lock(&pool->lock);
    TAILQ_INSERT_TAIL(&pool->jobs, &own, link);
    pthread_mutex_unlock(&pool->lock);
    for (size_t i = 1; i < count && i <= pool->started; i++)
        pthread_cond_signal(&pool->wake);

    work_on(&own);

    pthread_mutex_lock(&pool->lock);
    TAILQ_REMOVE(&pool->jobs, &own, link);
    while (own.active_workers > 0)
        pthread_cond_wait(&own.all_left, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_destroy(&own.all_left);
}

qd_status qd_workers_start(size_t threads, const qd_workers **out, qd_error *err)
{
    worker_pool *pool = malloc(sizeof *pool + threads * sizeof(pthread_t));
    if (!pool)
        return qd_fail(err, QD_NO_MEMORY, "--threads", "there is no memory for %zu", threads);
    *pool = (worker_pool){{threads, run, pool}, .lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
    TAILQ_INIT(&pool->jobs);
    *out = &pool->workers;
    for (; pool->started + 1 < threads; pool->started++) {
        const int failure = pthread_create(&pool->threads[pool->started], NULL, run_worker, pool);
        if (failure)
            return qd_fail(err, QD_NO_MEMORY, "--threads", "cannot start %zu: %s", threads, strerror(failure));
    }
    return QD_OK;
}

void qd_workers_stop(const qd_workers *workers)
{
    if (!workers)
        return;
    worker_pool *pool = workers->state;
    pthread_mutex_lock(&pool->lock);
    pool->is_stopping = true;
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
    for (size_t i = 0; i < pool->started; i++)
        pthread_join(pool->threads[i], NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
