/* Tests that apply only to PostgreSQL, which replicas share. */
#include "tests/server/store/fixture.h"

#define END_CONNECTIONS(condition)                                                                                     \
    "SELECT count(pg_terminate_backend(pid, 10000)) FROM pg_stat_activity "                                            \
    "WHERE datname = current_database() AND application_name = 'quantd' AND " condition

/* The fixture aborts on a warning from the sweeper, but a test that ends connections must allow such warnings. */
static void reopen_without_warnings(void)
{
    qd_store_close(store);
    OK(qd_store_open(&(qd_store_options){.location = location}, &store, &error));
}

TEST_ON(postgresql, a_newer_or_foreign_schema_is_refused)
{
    qd_store *second = NULL;
    qd_store_close(store);
    store = NULL;
    const qd_store_options options = {.location = location};
    ask_database("UPDATE quantd_schema SET version = 1000");
    FAILS(qd_store_open(&options, &second, &error), QD_UNAVAILABLE, "newer quantd");
    ask_database("DROP SCHEMA quantd CASCADE; CREATE SCHEMA quantd; CREATE TABLE quantd.other (id int)");
    FAILS(qd_store_open(&options, &second, &error), QD_CONFLICT, "not a quantd store");
    cr_assert(ask_database("SELECT count(*) FROM pg_tables WHERE schemaname = 'quantd'") == 1);
    ask_database("DROP TABLE quantd.other");
    reopen((qd_store_options){0});
}

TEST_ON(postgresql, a_failure_to_open_shows_no_password)
{
    /* The first URL reaches the server, but names a missing database. The others are refused before connecting. */
    const char *server = strchr(location, '@');
    const char *forms[] = {"postgresql://quantd:secret", "postgresql://quantd:secret%zz",
                           "postgresql://quantd:a@secret", "postgresql://quantd:secret/a", "postgresq://quantd:secret"};
    for (size_t i = 0; i < QD_COUNT(forms); i++) {
        qd_store *second = NULL;
        const char *url = qd_arena_format(arena, &error, "%s%s_missing", forms[i], server);
        FAILS(qd_store_open(&(qd_store_options){.location = url}, &second, &error), i ? QD_INVALID : QD_UNAVAILABLE,
              NULL);
        cr_assert(!strstr(error.detail, "secret") && !strchr(error.detail, '\n'), "%s", error.detail);
    }
}

static qd_status write_and_lose_the_connection(qd_txn *txn, void *state, qd_error *err)
{
    qd_session session;
    QD_TRY(qd_store_lock_session(txn, "a", false, 0, &session, err));
    ask_database(END_CONNECTIONS("state = 'idle in transaction'"));
    return state ? qd_store_put_records(txn, arena, QD_RECORD_CALIBRATOR, "a", state, 1, err) : QD_OK;
}

TEST_ON(postgresql, only_a_connection_lost_at_the_commit_leaves_the_outcome_open)
{
    reopen_without_warnings();
    OK(make_session("a", 0));
    cr_assert(ask_database(END_CONNECTIONS("true")) > 0);
    OK(put_calibrator("a", "x", ""));
    FAILS(qd_store_write(store, "a", write_and_lose_the_connection, &(qd_record){.name = "y"}, &error), QD_UNAVAILABLE,
          "was lost");
    FAILS(qd_store_write(store, "a", write_and_lose_the_connection, NULL, &error), QD_OUTCOME_UNKNOWN,
          "Idempotency-Key");
    OK(qd_store_ping(store, &error));
}

TEST_ON(postgresql, a_full_disk_stops_neither_an_export_nor_a_delete)
{
    int64_t blob = 0;
    OK(put_weight("a", "w", 1, &blob));
    ask_database("CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';"
                 "CREATE TRIGGER no_room BEFORE INSERT ON holds EXECUTE FUNCTION refuse()");
    FAILS(put_weight("a", "v", 1, &(int64_t){0}), QD_FULL, "disk is full");
    qd_lease *lease = NULL;
    qd_record *leased = NULL;
    size_t count = 0;
    OK(qd_store_begin_lease(store, &lease, &error));
    OK(qd_store_lease_records(lease, arena, QD_RECORD_WEIGHT, "a", false, &leased, &count, &error));
    cr_assert(count == 1 && leased[0].blob == blob);
    qd_store_end_lease(lease);
    OK(delete_session("a"));
}

TEST_ON(postgresql, a_lease_keeps_a_blob_from_other_sweepers_while_it_is_renewed)
{
    qd_store *replica = open_store((qd_store_options){0});
    qd_lease *lease = NULL;
    int64_t blob = 0;
    OK(qd_store_begin_lease(store, &lease, &error));
    OK(stage_blob(lease, 1, &blob));
    for (int round = 0; round < 5; round++) {
        qd_store_skip_time(store, 20000);
        cr_assert(qd_store_sweep_now(store));
        qd_store_skip_time(replica, 20000);
        cr_assert(qd_store_sweep_now(replica));
    }
    OK(check_blob(blob, 1));

    /* Time passes for the replica alone, as if this process had hung. */
    qd_store_skip_time(replica, 61000);
    cr_assert(qd_store_sweep_now(replica));
    qd_store_close(replica);
    FAILS(put_record(QD_RECORD_WEIGHT, "a", &(qd_record){.name = "w", .blob = blob}), QD_UNAVAILABLE, "send it again");
    qd_store_end_lease(lease);
    cr_assert(count_rows() == 0 && swept_stats()->stored_bytes == 0);
}
