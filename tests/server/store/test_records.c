/* Tests of records, histories and blobs, and of how the sweeper removes them. */
#include "tests/server/store/fixture.h"

TEST_ON_ALL(a_record_comes_back_as_it_was_put)
{
    const uint8_t binary[] = {0, 0xff, '\\', 0, '\''};
    qd_record put = {"x", .header = {binary, sizeof binary}, .state = text_bytes("state")}, got;
    OK(put_record(QD_RECORD_CALIBRATOR, "a", &put));
    OK(get_record(QD_RECORD_CALIBRATOR, "a", "x", &got));
    cr_assert(got.header.size == sizeof binary && memcmp(got.header.data, binary, sizeof binary) == 0);
    cr_assert(has_text(got.state, "state") && got.version == put.version && got.blob == 0);
    FAILS(get_record(QD_RECORD_WEIGHT, "a", "x", &got), QD_NOT_FOUND, "no weights named 'x'");
    FAILS(get_record(QD_RECORD_CALIBRATOR, "b", "x", &got), QD_NOT_FOUND, "'b' does not exist");

    OK(put_record(QD_RECORD_CALIBRATOR, "a", &(qd_record){.name = "x"}));
    OK(get_record(QD_RECORD_CALIBRATOR, "a", "x", &got));
    cr_assert(got.header.size == 0 && got.state.size == 0 && got.version != put.version);
    OK(delete_record(QD_RECORD_CALIBRATOR, "a", "x"));
    FAILS(delete_record(QD_RECORD_CALIBRATOR, "a", "x"), QD_NOT_FOUND, "GET /sessions/a/calibrators");
    qd_session session;
    OK(get_session("a", &session));
    cr_assert(session.calibrator_count == 0 && swept_stats()->stored_bytes == strlen("a"));
}

typedef struct listing {
    bool with_state;
    qd_record *records;
    size_t count;
} listing;

static qd_status list_a(qd_txn *txn, void *state, qd_error *err)
{
    listing *list = state;
    return qd_store_list_records(txn, arena, QD_RECORD_CALIBRATOR, "a", list->with_state, &list->records, &list->count,
                                 err);
}

TEST_ON_ALL(names_stay_text_and_sort_by_their_bytes)
{
    const char *sorted[] = {"\n", "$1", "%", "'; DROP TABLE records; --", "010", "10", "1e1", "Z", "\\",
                            "a",  "a ", "é"};
    for (size_t i = QD_COUNT(sorted); i-- > 0;)
        OK(put_calibrator("a", sorted[i], sorted[i]));
    for (int with_state = 0; with_state <= 1; with_state++) {
        listing list = {.with_state = with_state};
        OK(qd_store_read(store, list_a, &list, &error));
        cr_assert(list.count == QD_COUNT(sorted));
        for (size_t i = 0; i < list.count; i++) {
            cr_assert(strcmp(list.records[i].name, sorted[i]) == 0, "%s", sorted[i]);
            cr_assert(with_state ? has_text(list.records[i].state, sorted[i]) : list.records[i].state.size == 0);
        }
    }
}

TEST_ON_ALL(versions_and_blob_ids_are_never_used_again)
{
    int64_t last_version = 0, last_blob = 0;
    for (int round = 0; round < 4; round++) {
        qd_record record;
        int64_t blob = 0;
        OK(put_weight("a", "w", 1, &blob));
        OK(get_record(QD_RECORD_WEIGHT, "a", "w", &record));
        cr_assert(record.version > last_version && blob > last_blob);
        last_version = record.version;
        last_blob = blob;
        OK(delete_session("a"));
        swept_stats();
        if (round % 2)
            reopen((qd_store_options){0});
    }
}

TEST_ON_ALL(a_history_grows_in_order_and_goes_with_its_calibrator)
{
    OK(put_calibrator("a", "x", ""));
    cr_assert(history_of("a", "x").size == 0);
    const char *pieces[] = {"one", "", "two", "three"};
    for (size_t i = 0; i < QD_COUNT(pieces); i++) {
        OK(append_history("a", "x", pieces[i]));
        OK(put_calibrator("a", "x", pieces[i]));
    }
    OK(append_history("a", "y", "other"));
    swept_stats();
    cr_assert(has_text(history_of("a", "x"), "onetwothree"));
    qd_session session;
    OK(get_session("a", &session));
    cr_assert(session.calibrator_count == 1 && session.weight_count == 0);
    OK(delete_record(QD_RECORD_CALIBRATOR, "a", "x"));
    cr_assert(history_of("a", "x").size == 0 && has_text(history_of("a", "y"), "other"));
    cr_assert(swept_stats()->stored_bytes == strlen("a") + strlen("y") + strlen("other"));
}

TEST_ON_ALL(a_blob_stays_while_a_lease_or_a_record_keeps_it)
{
    qd_lease *upload = NULL, *export = NULL;
    int64_t old = 0, abandoned = 0, replacement = 0;
    OK(qd_store_begin_lease(store, &upload, &error));
    OK(stage_blob(upload, 2, &old));
    OK(stage_blob(upload, 1, &abandoned));
    swept_stats();
    OK(check_blob(abandoned, 1));
    OK(put_record(QD_RECORD_WEIGHT, "a", &(qd_record){.name = "w", .blob = old}));
    qd_store_end_lease(upload);
    swept_stats();
    FAILS(check_blob(abandoned, 1), QD_INTERNAL, "is missing");
    FAILS(put_record(QD_RECORD_WEIGHT, "a", &(qd_record){.name = "v", .blob = abandoned}), QD_UNAVAILABLE, "again");

    qd_record *leased = NULL;
    size_t count = 0;
    OK(qd_store_begin_lease(store, &export, &error));
    FAILS(qd_store_lease_records(export, arena, QD_RECORD_WEIGHT, "b", false, &leased, &count, &error), QD_NOT_FOUND,
          "'b'");
    OK(qd_store_lease_records(export, arena, QD_RECORD_WEIGHT, "a", false, &leased, &count, &error));
    cr_assert(count == 1 && leased[0].blob == old);
    OK(put_weight("a", "w", 1, &replacement));
    OK(delete_session("a"));
    cr_assert(swept_stats()->stored_bytes == 0);
    OK(check_blob(old, 2));
    FAILS(check_blob(replacement, 1), QD_INTERNAL, "is missing");
    qd_store_end_lease(export);
    swept_stats();
    FAILS(check_blob(old, 2), QD_INTERNAL, "is missing");
}

TEST_ON_ALL(leasing_one_weight_keeps_no_other)
{
    qd_lease *lease = NULL;
    qd_record leased;
    int64_t wanted = 0, other = 0;
    OK(put_weight("a", "wanted", 1, &wanted));
    OK(put_weight("a", "other", 1, &other));
    OK(qd_store_begin_lease(store, &lease, &error));
    FAILS(qd_store_lease_record(lease, arena, QD_RECORD_WEIGHT, "a", "none", false, &leased, &error), QD_NOT_FOUND,
          "'none'");
    OK(qd_store_lease_record(lease, arena, QD_RECORD_WEIGHT, "a", "wanted", false, &leased, &error));
    OK(delete_session("a"));
    swept_stats();
    cr_assert(leased.blob == wanted);
    OK(check_blob(wanted, 1));
    FAILS(check_blob(other, 1), QD_INTERNAL, "is missing");
    qd_store_end_lease(lease);
}

TEST_ON_ALL(a_calibrator_keeps_a_blob_as_a_weight_does)
{
    qd_lease *upload = NULL, *one = NULL, *all = NULL;
    qd_record first = {"x", .state = text_bytes("first")}, second = {"x", .state = text_bytes("second")}, leased;
    int64_t weight = 0;
    OK(qd_store_begin_lease(store, &upload, &error));
    OK(stage_blob(upload, 2, &first.blob));
    OK(stage_blob(upload, 1, &second.blob));
    OK(put_record(QD_RECORD_CALIBRATOR, "a", &first));
    OK(put_calibrator("a", "z", "no blob"));
    OK(put_weight("a", "x", 1, &weight));

    OK(qd_store_begin_lease(store, &one, &error));
    FAILS(qd_store_lease_record(one, arena, QD_RECORD_CALIBRATOR, "a", "y", true, &leased, &error), QD_NOT_FOUND,
          "no calibrator named 'y'");
    OK(qd_store_lease_record(one, arena, QD_RECORD_CALIBRATOR, "a", "z", true, &leased, &error));
    cr_assert(leased.blob == 0 && has_text(leased.state, "no blob"));
    OK(qd_store_lease_record(one, arena, QD_RECORD_CALIBRATOR, "a", "x", true, &leased, &error));
    cr_assert(leased.blob == first.blob && has_text(leased.state, "first"));
    OK(put_record(QD_RECORD_CALIBRATOR, "a", &second));
    qd_store_end_lease(upload);
    const size_t small_bytes = strlen("a") + 2 * strlen("x") + strlen("second") + strlen("z") + strlen("no blob");
    /* The session has two chunks: the second calibrator's and the weight's. The replaced blob no longer counts. */
    cr_assert(swept_stats()->stored_bytes == small_bytes + (size_t)2 * QD_CHUNK_BYTES);
    OK(check_blob(first.blob, 2));
    qd_store_end_lease(one);
    swept_stats();
    FAILS(check_blob(first.blob, 1), QD_INTERNAL, "is missing");

    qd_record *listed = NULL;
    size_t count = 0;
    OK(qd_store_begin_lease(store, &all, &error));
    OK(qd_store_lease_records(all, arena, QD_RECORD_CALIBRATOR, "a", true, &listed, &count, &error));
    cr_assert(count == 2 && listed[0].blob == second.blob && has_text(listed[0].state, "second"));
    OK(delete_record(QD_RECORD_CALIBRATOR, "a", "x"));
    OK(delete_record(QD_RECORD_WEIGHT, "a", "x"));
    swept_stats();
    OK(check_blob(second.blob, 1));
    FAILS(check_blob(weight, 1), QD_INTERNAL, "is missing");
    qd_store_end_lease(all);
    cr_assert(swept_stats()->stored_bytes == strlen("a") + strlen("z") + strlen("no blob"));
    FAILS(check_blob(second.blob, 1), QD_INTERNAL, "is missing");
}

static qd_status fill_session(qd_txn *txn, void *state, qd_error *err)
{
    qd_session session;
    QD_TRY(qd_store_lock_session(txn, state, true, 60, &session, err));
    for (int i = 0; i < 200; i++) {
        qd_record record = {.name = numbered("c", i), .state = text_bytes("state")};
        QD_TRY(qd_store_put_records(txn, arena, QD_RECORD_CALIBRATOR, state, &record, 1, err));
        QD_TRY(qd_store_append_histories(txn, arena, state, &(qd_record){record.name, .state = record.state}, 1, err));
        QD_TRY(qd_store_put_receipt(txn, state, record.name, &(qd_receipt){.content_type = ""}, err));
    }
    return QD_OK;
}

TEST_ON_LASTING(the_sweep_leaves_no_row_of_a_large_session)
{
    int64_t blob = 0;
    OK(qd_store_write(store, "deleted", fill_session, "deleted", &error));
    OK(qd_store_write(store, "expired", fill_session, "expired", &error));
    OK(put_weight("expired", "w", 20, &blob));
    cr_assert(count_rows() == 2 * (1 + 200 * 5) + 2 + 20);
    OK(delete_session("deleted"));
    qd_store_skip_time(store, 3600000);
    const qd_store_stats *stats = swept_stats();
    cr_assert(count_rows() == 0 && stats->sessions == 0 && stats->stored_bytes == 0);
}
