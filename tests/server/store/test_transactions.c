/* Tests of atomicity, snapshots and concurrent writers. */
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/server/store/fixture.h"

static qd_status write_everything(qd_txn *txn, void *state, qd_error *err)
{
    qd_session session;
    qd_record calibrator = {.name = "x", .state = text_bytes("new")}, weight = {.name = "w"};
    QD_TRY(qd_store_lock_session(txn, "a", true, 0, &session, err));
    QD_TRY(qd_store_put_records(txn, arena, QD_RECORD_CALIBRATOR, "a", &calibrator, 1, err));
    QD_TRY(qd_store_append_histories(txn, arena, "a", &(qd_record){"x", .state = text_bytes("new")}, 1, err));
    QD_TRY(qd_store_create_blob(txn, state, &weight.blob, err));
    QD_TRY(qd_store_put_chunk(txn, weight.blob, 0, text_bytes("new"), err));
    QD_TRY(qd_store_put_records(txn, arena, QD_RECORD_WEIGHT, "a", &weight, 1, err));
    /* The status is ignored on purpose: a failed statement must roll the transaction back even then. */
    qd_store_put_receipt(txn, "a", "key", &(qd_receipt){.content_type = ""}, err);
    return QD_OK;
}

TEST_ON_ALL(a_failure_at_any_step_changes_nothing)
{
    int64_t blob = 0;
    qd_lease *lease = NULL;
    qd_record record;
    OK(put_calibrator("a", "x", "old"));
    OK(put_weight("a", "w", 1, &blob));
    OK(qd_store_begin_lease(store, &lease, &error));
    const uint64_t bytes_before = swept_stats()->stored_bytes;

    int64_t step = 1;
    for (;; step++) {
        qd_store_fail_step(store, step, QD_FULL, step % 2);
        const qd_status status = qd_store_write(store, "a", write_everything, lease, &error);
        if (!qd_store_step_failed(store))
            break;
        FAILS(status, QD_FULL, "a test");
        OK(get_record(QD_RECORD_CALIBRATOR, "a", "x", &record));
        cr_assert(has_text(record.state, "old") && history_of("a", "x").size == 0);
        FAILS(get_receipt("a", "key", &(qd_receipt){0}), QD_NOT_FOUND, NULL);
        cr_assert(swept_stats()->stored_bytes == bytes_before);
        OK(check_blob(blob, 1));
    }
    qd_store_end_lease(lease);
    cr_assert(step > 15 && has_text(history_of("a", "x"), "new"));
    OK(get_receipt("a", "key", &(qd_receipt){0}));
}

typedef struct writer {
    pthread_t thread;
    qd_store *store;
    int rounds;
    bool refuses;  /* The work fails after it has written. */
    sem_t *inside; /* If this is set, the work posts it, and then keeps its transaction open for a while. */
    qd_arena *arena;
    qd_status status;
    qd_error err;
} writer;

static qd_status count_up(qd_txn *txn, void *state, qd_error *err)
{
    const writer *self = state;
    qd_session session;
    qd_record record;
    int64_t count = 0;
    QD_TRY(qd_store_lock_session(txn, "a", true, 0, &session, err));
    if (qd_store_get_record(txn, self->arena, QD_RECORD_CALIBRATOR, "a", "x", true, &record, err) == QD_OK)
        memcpy(&count, record.state.data, sizeof count);
    count++;
    record = (qd_record){.name = "x", .state = {(const uint8_t *)&count, sizeof count}};
    QD_TRY(qd_store_put_records(txn, self->arena, QD_RECORD_CALIBRATOR, "a", &record, 1, err));
    QD_TRY(qd_store_append_histories(txn, self->arena, "a", &(qd_record){"x", .state = record.state}, 1, err));
    if (self->inside) {
        sem_post(self->inside);
        usleep(500000);
    }
    return self->refuses ? qd_fail(err, QD_CONFLICT, NULL, "refused") : QD_OK;
}

static void *run_writer(void *state)
{
    writer *self = state;
    self->arena = qd_arena_new(NULL, &self->err);
    for (int i = 0; i < self->rounds && (self->status == QD_OK || self->status == QD_CONFLICT); i++)
        self->status = qd_store_write(self->store, "a", count_up, self, &self->err);
    qd_arena_free(self->arena);
    return NULL;
}

static void start_writer(writer *self, writer settings)
{
    *self = settings;
    cr_assert(pthread_create(&self->thread, NULL, run_writer, self) == 0);
}

static void check_counted_to(int64_t expected)
{
    const qd_bytes history = history_of("a", "x");
    cr_assert(history.size == (size_t)expected * sizeof expected, "%zu bytes", history.size);
    for (int64_t count = 1; count <= expected; count++)
        cr_assert(memcmp(history.data + (size_t)(count - 1) * sizeof count, &count, sizeof count) == 0);
}

TEST_ON_ALL(writers_lose_no_update_and_refused_ones_leave_none)
{
    qd_store *replica = strstr(location, "://") ? open_store((qd_store_options){.connections = 2}) : NULL;
    writer writers[8];
    for (size_t i = 0; i < QD_COUNT(writers); i++)
        start_writer(&writers[i],
                     (writer){.store = replica && i % 2 ? replica : store, .rounds = 25, .refuses = i >= 6});
    for (size_t i = 0; i < QD_COUNT(writers); i++)
        pthread_join(writers[i].thread, NULL);
    qd_store_close(replica);
    for (size_t i = 0; i < QD_COUNT(writers); i++)
        cr_assert(writers[i].status == (i >= 6 ? QD_CONFLICT : QD_OK), "%s", writers[i].err.detail);
    check_counted_to(INT64_C(6) * 25);
    cr_assert(swept_stats()->sessions == 1);
}

/* The first writer keeps its transaction open while the other three queue up and `meanwhile` runs. */
static void write_as_a_group(writer writers[4], void (*meanwhile)(void))
{
    sem_t inside;
    sem_init(&inside, 0, 0);
    start_writer(&writers[0], (writer){.store = store, .rounds = 1, .inside = &inside});
    sem_wait(&inside);
    for (int i = 1; i < 4; i++)
        start_writer(&writers[i], (writer){.store = store, .rounds = 1, .refuses = i == 2});
    meanwhile();
    for (int i = 0; i < 4; i++)
        pthread_join(writers[i].thread, NULL);
    writers[0].inside = NULL;
}

static void check_nothing_shows(void)
{
    FAILS(get_session("a", &(qd_session){0}), QD_NOT_FOUND, NULL);
}

TEST_ON(sqlite, waiting_writers_share_a_commit_and_delay_no_reader)
{
    writer writers[4];
    swept_stats();
    write_as_a_group(writers, check_nothing_shows);
    const qd_store_stats *stats = qd_store_get_stats(store);
    cr_assert(stats->writes == 4 && stats->commits == 1);
    check_counted_to(3);
}

static void fail_soon(void)
{
    qd_store_fail_step(store, 5, QD_FULL, true);
}

TEST_ON(sqlite, a_failed_commit_fails_its_whole_group)
{
    writer writers[4];
    swept_stats();
    write_as_a_group(writers, fail_soon);
    for (int i = 0; i < 4; i++)
        cr_assert(writers[i].status == QD_FULL);
    check_nothing_shows();
}

static qd_status read_around_a_write(qd_txn *txn, void *state, qd_error *err)
{
    qd_record *records = state;
    QD_TRY(qd_store_get_record(txn, arena, QD_RECORD_CALIBRATOR, "a", "y", true, &records[0], err));
    QD_TRY(put_calibrator("a", "y", "after"));
    return qd_store_get_record(txn, arena, QD_RECORD_CALIBRATOR, "a", "y", true, &records[1], err);
}

TEST_ON_LASTING(a_read_sees_one_snapshot)
{
    qd_record records[2];
    OK(put_calibrator("a", "y", "before"));
    OK(qd_store_read(store, read_around_a_write, records, &error));
    cr_assert(has_text(records[0].state, "before") && has_text(records[1].state, "before"));
    reopen((qd_store_options){0});
    OK(get_record(QD_RECORD_CALIBRATOR, "a", "y", &records[0]));
    cr_assert(has_text(records[0].state, "after"));
}
