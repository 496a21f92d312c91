#include "tests/server/store/fixture.h"

#include <dirent.h>
#include <libpq-fe.h>
#include <sqlite3.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

qd_store *store;
qd_arena *arena;
qd_error error;
char directory[] = "/tmp/quantd-store-XXXXXX";
char location[512];

void check_status(qd_status got, qd_status expected, const char *words, const char *file, int line)
{
    cr_assert(got == expected, "%s:%d: status %d, not %d: %s", file, line, got, expected, got ? error.detail : "");
    cr_assert(!words || strstr(error.detail, words), "%s:%d: '%s' is not in: %s", file, line, words, error.detail);
}

static void fail_on_warning(void *state, const char *message)
{
    (void)state;
    fprintf(stderr, "%s\n", message);
    abort();
}

qd_store *open_store(qd_store_options options)
{
    qd_store *opened = NULL;
    options.location = location;
    options.warn = fail_on_warning;
    OK(qd_store_open(&options, &opened, &error));
    return opened;
}

void reopen(qd_store_options options)
{
    qd_store_close(store);
    store = NULL;
    store = open_store(options);
}

static void set_up(void)
{
    arena = qd_arena_new(NULL, &error);
    cr_assert(arena && mkdtemp(directory));
}

void set_up_sqlite(void)
{
    set_up();
    snprintf(location, sizeof location, "%s", in_directory("store.db"));
    reopen((qd_store_options){0});
}

void set_up_memory(void)
{
    set_up();
    snprintf(location, sizeof location, "memory");
    reopen((qd_store_options){0});
}

static int64_t ask_postgres(const char *url, const char *sql)
{
    PGconn *connection = PQconnectdb(url);
    PQclear(PQexec(connection, "SET search_path = quantd; SET client_min_messages = error"));
    PGresult *result = PQexec(connection, sql);
    cr_assert(*PQerrorMessage(connection) == '\0', "%s: %s", sql, PQerrorMessage(connection));
    const int64_t answer = PQntuples(result) > 0 ? strtoll(PQgetvalue(result, 0, 0), NULL, 10) : 0;
    PQclear(result);
    PQfinish(connection);
    return answer;
}

void set_up_postgresql(void)
{
    set_up();
    const char *server = getenv("TEST_POSTGRES");
    if (!server) {
        cr_assert_fail("TEST_POSTGRES is not set; run this through ctest, or tests/support/postgres.py");
        return;
    }
    /* Like most real databases, this one has a collation that sorts differently from strcmp. */
    const char *name = numbered("test_", (int)getpid());
    ask_postgres(server,
                 qd_arena_format(arena, &error,
                                 "CREATE DATABASE %s TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en'", name));
    snprintf(location, sizeof location, "%.*s/%s", (int)(strrchr(server, '/') - server), server, name);
    reopen((qd_store_options){0});
}

static size_t visit_files(bool remove_them)
{
    size_t count = 0;
    DIR *listing = opendir(directory);
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        if (entry->d_name[0] == '.')
            continue;
        count++;
        if (remove_them)
            unlink(in_directory(entry->d_name));
    }
    if (listing)
        closedir(listing);
    return count;
}

size_t count_files(void)
{
    return visit_files(false);
}

void tear_down(void)
{
    qd_store_close(store);
    visit_files(true);
    rmdir(directory);
    qd_arena_free(arena);
}

qd_bytes text_bytes(const char *text)
{
    return (qd_bytes){(const uint8_t *)text, strlen(text)};
}

bool has_text(qd_bytes bytes, const char *text)
{
    return bytes.size == strlen(text) && memcmp(bytes.data, text, bytes.size) == 0;
}

const char *numbered(const char *prefix, int number)
{
    return qd_arena_format(arena, &error, "%s%04d", prefix, number);
}

const char *in_directory(const char *name)
{
    return qd_arena_format(arena, &error, "%s/%s", directory, name);
}

int64_t file_size(const char *path)
{
    struct stat facts;
    return stat(path, &facts) == 0 ? facts.st_size : -1;
}

static int keep_first_cell(void *state, int count, char **cells, char **names)
{
    (void)count;
    (void)names;
    *(int64_t *)state = strtoll(cells[0], NULL, 10);
    return 0;
}

int64_t ask_database(const char *sql)
{
    if (strstr(location, "://"))
        return ask_postgres(location, sql);
    sqlite3 *handle = NULL;
    int64_t answer = 0;
    cr_assert(sqlite3_open(location, &handle) == SQLITE_OK);
    sqlite3_busy_timeout(handle, 10000);
    cr_assert(sqlite3_exec(handle, sql, keep_first_cell, &answer, NULL) == SQLITE_OK, "%s", sqlite3_errmsg(handle));
    sqlite3_close(handle);
    return answer;
}

int64_t count_rows(void)
{
    return ask_database("SELECT (SELECT count(*) FROM sessions) + (SELECT count(*) FROM records) + "
                        "(SELECT count(*) FROM blobs) + (SELECT count(*) FROM chunks) + "
                        "(SELECT count(*) FROM receipts)");
}

const qd_store_stats *swept_stats(void)
{
    cr_assert(qd_store_sweep_now(store));
    return qd_store_get_stats(store);
}
