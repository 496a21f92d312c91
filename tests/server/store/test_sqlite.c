/* Tests that apply only to a SQLite store in a file. */
#include <stdio.h>
#include <unistd.h>

#include "tests/server/store/fixture.h"

enum { MIB = 1 << 20 };

static qd_bytes read_store_file(void)
{
    const size_t size = (size_t)file_size(location);
    uint8_t *bytes = qd_arena_alloc(arena, size, 1, &error);
    FILE *file = fopen(location, "rb");
    cr_assert(file && fread(bytes, 1, size, file) == size && fclose(file) == 0);
    return (qd_bytes){bytes, size};
}

static void close_store(void)
{
    qd_store_close(store);
    store = NULL;
}

static void check_refused_untouched(const char *words)
{
    const qd_bytes before = read_store_file();
    FAILS(qd_store_open(&(qd_store_options){.location = location}, &store, &error), QD_CONFLICT, words);
    FAILS(qd_store_backup(location, in_directory("copy.db"), &error), QD_CONFLICT, words);
    const qd_bytes after = read_store_file();
    cr_assert(before.size == after.size && memcmp(before.data, after.data, before.size) == 0);
    cr_assert(count_files() == 1);
}

TEST_ON(sqlite, a_newer_or_foreign_file_is_refused_untouched)
{
    close_store();
    ask_database("PRAGMA user_version = 1000");
    check_refused_untouched("newer quantd");

    cr_assert(unlink(location) == 0);
    ask_database("PRAGMA journal_mode = WAL; CREATE TABLE sessions (id)");
    check_refused_untouched("not a quantd store");

    FILE *file = fopen(location, "w");
    cr_assert(file && fputs("x", file) >= 0 && fclose(file) == 0);
    check_refused_untouched("not a quantd store");
}

TEST_ON(sqlite, one_process_owns_the_file_by_any_name)
{
    qd_store *second = NULL;
    const char *alias = in_directory("alias.db");
    cr_assert(symlink(location, alias) == 0);
    FAILS(qd_store_open(&(qd_store_options){.location = alias}, &second, &error), QD_CONFLICT, "in use");
    FAILS(qd_store_open(&(qd_store_options){.location = in_directory("no/such.db")}, &second, &error), QD_UNAVAILABLE,
          "cannot be written");
}

TEST_ON(sqlite, ids_stay_fresh_if_the_clock_goes_back)
{
    qd_record record = {.name = "x"};
    close_store();
    ask_database("UPDATE ids SET ceiling = 4000000000000000");
    int64_t last = 4000000000000000;
    for (int round = 0; round < 2; round++) {
        reopen((qd_store_options){0});
        OK(put_record(QD_RECORD_CALIBRATOR, "a", &record));
        cr_assert(record.version > last);
        last = record.version;
    }
}

TEST_ON(sqlite, the_log_stays_small_and_space_comes_back)
{
    const char *log = in_directory("store.db-wal");
    qd_lease *lease = NULL;
    int64_t abandoned = 0, kept = 0;
    OK(qd_store_begin_lease(store, &lease, &error));
    OK(stage_blob(lease, 48, &abandoned));
    OK(put_weight("a", "w", 3, &kept)); /* This lands at the end of the file, so shrinking must move it. */
    cr_assert(file_size(location) > INT64_C(51) * MIB && file_size(log) <= INT64_C(14) * MIB);
    qd_store_end_lease(lease);
    swept_stats();
    cr_assert(file_size(location) < INT64_C(4) * MIB && file_size(log) <= INT64_C(2) * MIB);
    OK(check_blob(kept, 3));
    cr_assert(ask_database("SELECT integrity_check = 'ok' FROM pragma_integrity_check") == 1);
}

TEST_ON(sqlite, a_backup_restores_and_replaces_no_file)
{
    int64_t blob = 0;
    const char *copy = in_directory("copy.db");
    OK(put_weight("a", "w", 2, &blob));
    close_store();
    OK(qd_store_backup(location, copy, &error));
    FAILS(qd_store_backup(location, copy, &error), QD_CONFLICT, "already exists");
    FAILS(qd_store_backup(in_directory("none.db"), in_directory("other.db"), &error), QD_UNAVAILABLE, "none.db");
    FAILS(qd_store_backup("memory", copy, &error), QD_INVALID, "in a file");
    cr_assert(count_files() == 2 && rename(copy, location) == 0);
    reopen((qd_store_options){0});
    OK(check_blob(blob, 2));
    cr_assert(ask_database("PRAGMA auto_vacuum") == 2 && ask_database("PRAGMA page_size") == 16384);
}
