/* Tests of sessions, their expiry, receipts and quotas. */
#include "tests/server/store/fixture.h"

enum { HOUR_MS = 3600000, HOUR = 3600 };

static qd_status lock_a(qd_txn *txn, void *state, qd_error *err)
{
    return qd_store_lock_session(txn, "a", true, 60, state, err);
}

TEST_ON_ALL(a_session_is_made_once)
{
    qd_session first, second;
    FAILS(get_session("a", &first), QD_NOT_FOUND, "'a' does not exist");
    FAILS(delete_session("a"), QD_NOT_FOUND, "GET /sessions");
    OK(qd_store_write(store, "a", lock_a, &first, &error));
    OK(qd_store_write(store, "a", lock_a, &second, &error));
    cr_assert(first.is_new && !second.is_new);
    cr_assert(first.ttl_seconds == 60 && first.expires_ms == first.created_ms + 60000);
    cr_assert(second.created_ms == first.created_ms);
    cr_assert(swept_stats()->sessions == 1);
    FAILS(qd_store_read(store, lock_a, &first, &error), QD_INTERNAL, "for reading");
}

typedef struct page {
    const char *after;
    qd_session *sessions;
    size_t count;
} page;

static qd_status read_page(qd_txn *txn, void *state, qd_error *err)
{
    page *asked = state;
    return qd_store_list_sessions(txn, arena, asked->after, 3, &asked->sessions, &asked->count, err);
}

TEST_ON_ALL(pages_follow_the_bytes_and_leave_out_what_is_gone)
{
    const char *names[] = {"a", "B", "a-b", "_", "ab", "deleted", "expired"};
    for (size_t i = 0; i < QD_COUNT(names); i++)
        OK(make_session(names[i], i == 6 ? HOUR : 0));
    OK(put_calibrator("B", "x", ""));
    OK(delete_session("deleted"));
    qd_store_skip_time(store, HOUR_MS);

    page first = {0}, second = {.after = "a"};
    OK(qd_store_read(store, read_page, &first, &error));
    OK(qd_store_read(store, read_page, &second, &error));
    cr_assert(first.count == 3 && second.count == 2);
    const qd_session listed[] = {first.sessions[0], first.sessions[1], first.sessions[2], second.sessions[0],
                                 second.sessions[1]};
    const char *sorted[] = {"B", "_", "a", "a-b", "ab"};
    for (size_t i = 0; i < QD_COUNT(sorted); i++)
        cr_assert(strcmp(listed[i].id, sorted[i]) == 0 && listed[i].calibrator_count == (i == 0));
}

TEST_ON_ALL(a_name_that_is_used_again_inherits_nothing)
{
    for (int expires = 0; expires <= 1; expires++) {
        const char *session = numbered("s", expires);
        OK(make_session(session, HOUR));
        OK(put_calibrator(session, "x", "old"));
        OK(append_history(session, "x", "old"));
        OK(put_receipt(session, "key", "old", NULL));
        if (expires)
            qd_store_skip_time(store, HOUR_MS + 60000);
        else
            OK(delete_session(session));
        OK(make_session(session, 0));
        FAILS(get_record(QD_RECORD_CALIBRATOR, session, "x", &(qd_record){0}), QD_NOT_FOUND, "no calibrator");
        FAILS(get_receipt(session, "key", &(qd_receipt){0}), QD_NOT_FOUND, NULL);
        cr_assert(history_of(session, "x").size == 0);
    }
    const qd_store_stats *stats = swept_stats();
    cr_assert(stats->sessions == 2 && stats->stored_bytes == 2 * strlen("s0000"));
}

TEST_ON_ALL(reads_and_writes_put_expiry_off)
{
    const char *names[] = {"idle", "looked-at", "read", "written"};
    for (size_t i = 0; i < QD_COUNT(names); i++)
        OK(make_session(names[i], HOUR));
    qd_session session;
    qd_store_skip_time(store, HOUR_MS * 3 / 4);
    OK(get_session("looked-at", &session));
    OK(use_session("read"));
    OK(put_calibrator("written", "x", ""));
    qd_store_skip_time(store, HOUR_MS / 2);
    /* The first round checks before the sweeper has saved the read's time, and the second round after. */
    for (int round = 0; round < 2; round++) {
        for (size_t i = 0; i < QD_COUNT(names); i++)
            cr_assert(get_session(names[i], &session) == (i < 2 ? QD_NOT_FOUND : QD_OK), "%s", names[i]);
        cr_assert(swept_stats()->sessions == 2);
    }
    qd_store_skip_time(store, HOUR_MS);
    FAILS(use_session("read"), QD_NOT_FOUND, "expired");
    cr_assert(swept_stats()->sessions == 0);
}

TEST_ON_LASTING(uses_are_written_down_on_closing)
{
    enum { SESSIONS = 150 }; /* Saving this many uses takes several transactions. */
    for (int i = 0; i < SESSIONS; i++)
        OK(make_session(numbered("s", i), HOUR));
    qd_store_skip_time(store, HOUR_MS / 2);
    for (int i = 0; i < SESSIONS; i++)
        OK(use_session(numbered("s", i * 7 % SESSIONS)));
    reopen((qd_store_options){0});
    qd_store_skip_time(store, HOUR_MS * 5 / 4);
    cr_assert(swept_stats()->sessions == SESSIONS);
}

static qd_status set_ttl_of_a(qd_txn *txn, void *state, qd_error *err)
{
    return qd_store_set_session_ttl(txn, "a", *(const int64_t *)state, err);
}

TEST_ON_ALL(the_time_to_live_can_change)
{
    qd_session session;
    OK(make_session("a", HOUR));
    const int64_t endless[] = {0, INT64_MAX};
    for (size_t i = 0; i < QD_COUNT(endless); i++) {
        OK(qd_store_write(store, "a", set_ttl_of_a, &(int64_t){endless[i]}, &error));
        qd_store_skip_time(store, INT64_C(2) * HOUR_MS);
        OK(get_session("a", &session));
        cr_assert(session.ttl_seconds == endless[i] && session.expires_ms == endless[i]);
    }
    OK(qd_store_write(store, "a", set_ttl_of_a, &(int64_t){60}, &error));
    qd_store_skip_time(store, 60000);
    FAILS(get_session("a", &session), QD_NOT_FOUND, NULL);
}

TEST_ON_ALL(a_receipt_lasts_a_day)
{
    qd_receipt receipt;
    OK(put_receipt("a", "key\xff", "first", "headers"));
    OK(make_session("b", 0));
    FAILS(get_receipt("b", "key\xff", &receipt), QD_NOT_FOUND, NULL);
    qd_store_skip_time(store, INT64_C(23) * HOUR_MS);
    swept_stats();
    OK(get_receipt("a", "key\xff", &receipt));
    cr_assert(receipt.status == 201 && strcmp(receipt.content_type, "text/plain") == 0);
    cr_assert(has_text(receipt.fingerprint, "print") && has_text(receipt.body, "first"));
    cr_assert(receipt.headers && strcmp(receipt.headers, "headers") == 0);

    qd_store_skip_time(store, HOUR_MS);
    FAILS(get_receipt("a", "key\xff", &receipt), QD_NOT_FOUND, NULL);
    OK(put_receipt("a", "key\xff", "second", NULL));
    OK(get_receipt("a", "key\xff", &receipt));
    cr_assert(has_text(receipt.body, "second") && !receipt.headers);
    qd_store_skip_time(store, INT64_C(24) * HOUR_MS);
    cr_assert(swept_stats()->stored_bytes == strlen("a") + strlen("b"));
}

TEST_ON_ALL(quotas_of_sessions_and_calibrators)
{
    reopen((qd_store_options){.max_sessions = 2, .max_calibrators = 2});
    OK(put_calibrator("a", "x", ""));
    OK(put_calibrator("a", "y", ""));
    FAILS(put_calibrator("a", "z", ""), QD_FULL, "2 calibrators");
    OK(put_calibrator("a", "y", "replaced"));
    OK(put_record(QD_RECORD_WEIGHT, "a", &(qd_record){.name = "z"}));
    OK(put_calibrator("b", "z", ""));
    FAILS(make_session("c", 0), QD_FULL, "2 sessions");
    FAILS(get_session("c", &(qd_session){0}), QD_NOT_FOUND, NULL);

    OK(delete_record(QD_RECORD_CALIBRATOR, "a", "x"));
    OK(put_calibrator("a", "z", ""));
    OK(delete_session("b"));
    OK(make_session("c", 0));
}

TEST_ON_ALL(the_quota_of_bytes_counts_uploads_and_is_freed_at_once)
{
    reopen((qd_store_options){.max_stored_bytes = 4 * QD_CHUNK_BYTES + 100});
    int64_t kept = 0, other = 0;
    OK(put_weight("a", "w", 2, &kept));
    FAILS(put_weight("b", "w", 3, &other), QD_FULL, "--max-stored");
    OK(put_weight("b", "w", 2, &other));
    OK(delete_session("b"));
    OK(put_weight("c", "w", 2, &other));
    OK(check_blob(kept, 2));
    cr_assert(swept_stats()->stored_bytes == 2 * (strlen("a") + strlen("w") + (size_t)2 * QD_CHUNK_BYTES));
}

static qd_status check_visit(qd_txn *txn, void *state, qd_error *err)
{
    return qd_store_check_visit(txn, state, err);
}

TEST_ON_ALL(a_visited_session_expires_only_after_the_visit)
{
    qd_visit *visit = NULL;
    OK(make_session("a", 3600));
    OK(qd_store_begin_visit(store, "a", &visit, &error));
    qd_store_skip_time(store, INT64_C(5) * HOUR_MS);
    OK(get_session("a", &(qd_session){0}));
    cr_assert(swept_stats()->sessions == 1);
    OK(qd_store_write(store, "a", check_visit, visit, &error));

    qd_store_skip_time(store, INT64_C(5) * HOUR_MS);
    qd_store_end_visit(visit);
    qd_store_skip_time(store, HOUR_MS / 2);
    cr_assert(swept_stats()->sessions == 1);
    qd_store_skip_time(store, HOUR_MS);
    FAILS(get_session("a", &(qd_session){0}), QD_NOT_FOUND, NULL);
}

TEST_ON_ALL(a_visit_follows_a_session_that_is_made_later_and_revives_none)
{
    qd_visit *visit = NULL;
    OK(make_session("a", 3600));
    qd_store_skip_time(store, INT64_C(2) * HOUR_MS);
    OK(qd_store_begin_visit(store, "a", &visit, &error));
    FAILS(get_session("a", &(qd_session){0}), QD_NOT_FOUND, NULL);
    OK(qd_store_write(store, "a", check_visit, visit, &error));

    OK(make_session("a", 3600));
    qd_store_skip_time(store, INT64_C(2) * HOUR_MS);
    OK(delete_session("a"));
    FAILS(qd_store_write(store, "a", check_visit, visit, &error), QD_NOT_FOUND, "was deleted");
    OK(make_session("a", 0));
    FAILS(qd_store_write(store, "a", check_visit, visit, &error), QD_NOT_FOUND, "was deleted");
    qd_store_end_visit(visit);
}

TEST_ON(postgresql, a_visit_keeps_a_session_from_other_sweepers)
{
    qd_store *replica = open_store((qd_store_options){0});
    qd_visit *visit = NULL;
    OK(make_session("a", 3600));
    OK(qd_store_begin_visit(store, "a", &visit, &error));
    for (int round = 0; round < 5; round++) {
        qd_store_skip_time(store, HOUR_MS / 2);
        cr_assert(qd_store_sweep_now(store));
        qd_store_skip_time(replica, HOUR_MS / 2);
        cr_assert(qd_store_sweep_now(replica));
    }
    qd_store_close(replica);
    OK(qd_store_write(store, "a", check_visit, visit, &error));
    qd_store_end_visit(visit);
}

TEST_ON_ALL(a_full_count_makes_no_write_wait)
{
    reopen((qd_store_options){.max_sessions = 1, .max_calibrators = 1});
    OK(put_calibrator("a", "x", ""));
    FAILS(put_calibrator("a", "y", ""), QD_FULL, NULL);
    FAILS(make_session("b", 0), QD_FULL, NULL);
    cr_assert(!qd_store_awaits_room(store));
}

TEST_ON_ALL(writes_wait_for_the_sweep_only_while_the_quota_is_short)
{
    reopen((qd_store_options){.max_stored_bytes = UINT64_C(12) * QD_CHUNK_BYTES});
    qd_lease *lease = NULL;
    OK(qd_store_begin_lease(store, &lease, &error));
    FAILS(stage_blob(lease, 13, &(int64_t){0}), QD_FULL, "--max-stored");
    swept_stats();
    cr_assert(qd_store_awaits_room(store));
    qd_store_end_lease(lease);
    swept_stats();
    cr_assert(!qd_store_awaits_room(store));
}

TEST_ON_LASTING(writes_wait_for_the_sweep_only_while_the_disk_is_short)
{
    OK(put_weight("a", "w", 10, &(int64_t){0}));
    qd_store_fail_step(store, 1, QD_FULL, false);
    FAILS(make_session("b", 0), QD_FULL, NULL);
    cr_assert(qd_store_awaits_room(store));
    OK(delete_session("a"));
    swept_stats();
    cr_assert(!qd_store_awaits_room(store));
}
