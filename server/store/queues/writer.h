/* The queue for SQLite's one writing connection. A caller that finds the writer idle becomes the leader, and the jobs
 * that queue behind it are its followers. A lone caller therefore never waits, and many callers share one flush of the
 * disk. Jobs that arrive during that commit go to the writer's own thread, which runs group after group without
 * sleeping in between. */
#ifndef QD_SERVER_STORE_QUEUES_WRITER_H
#define QD_SERVER_STORE_QUEUES_WRITER_H

#include "server/store/transactions/transaction.h"

typedef struct qd_writer {
    qd_txn_context *context;
    qd_sql_connection *connection; /* NULL with PostgreSQL, where every connection of the pool may write. */
    pthread_mutex_t mutex;
    qd_txn_job *first, *last;
    bool is_busy; /* A caller or the writer's thread is running jobs. */
    pthread_t thread;
    sem_t has_work; /* Wakes the thread, either to take over the queue or to stop. */
    _Atomic bool is_stopping;
} qd_writer;

/* Connects to the database, and starts the thread. */
qd_status qd_writer_start(qd_writer *writer, qd_error *err);

/* Does nothing unless qd_writer_start has succeeded. No job may be running. */
void qd_writer_stop(qd_writer *writer);

/* Returns once `job` has been committed or has failed. */
void qd_writer_run(qd_writer *writer, qd_txn_job *job);

#endif
