/* Gives each test a fresh store, and wraps common transactions as single calls. Criterion runs each test in a process
 * of its own, so tests do not share these globals. */
#ifndef QD_TESTS_SERVER_STORE_FIXTURE_H
#define QD_TESTS_SERVER_STORE_FIXTURE_H

#include <criterion/criterion.h>
#include <string.h>

#include "server/store/open.h"
#include "server/store/testing.h"

extern qd_store *store;
extern qd_arena *arena;
extern qd_error error;
extern char directory[]; /* A temporary folder that has only a SQLite store's files. */
extern char location[];

void set_up_sqlite(void);
void set_up_memory(void);
void set_up_postgresql(void);
void tear_down(void);

#define TEST_ON(kind, name) Test(kind, name, .init = set_up_##kind, .fini = tear_down, .timeout = 120)
#define RUN_ON(kind, name)                                                                                             \
    TEST_ON(kind, name)                                                                                                \
    {                                                                                                                  \
        name();                                                                                                        \
    }
#define TEST_ON_LASTING(name)                                                                                          \
    static void name(void);                                                                                            \
    RUN_ON(sqlite, name) RUN_ON(postgresql, name) static void name(void)
#define TEST_ON_ALL(name)                                                                                              \
    static void name(void);                                                                                            \
    RUN_ON(sqlite, name) RUN_ON(memory, name) RUN_ON(postgresql, name) static void name(void)

void check_status(qd_status got, qd_status expected, const char *words, const char *file, int line);
#define OK(call) check_status((call), QD_OK, NULL, __FILE__, __LINE__)
#define FAILS(call, status, words) check_status((call), (status), (words), __FILE__, __LINE__)

qd_store *open_store(qd_store_options options); /* Opens a store at `location`. */
void reopen(qd_store_options options);

qd_bytes text_bytes(const char *text);
bool has_text(qd_bytes bytes, const char *text);
const char *numbered(const char *prefix, int number);
const char *in_directory(const char *name);
int64_t file_size(const char *path);
size_t count_files(void);

/* Runs `sql` on a connection of its own, and returns the first value. It cannot reach a store in memory. */
int64_t ask_database(const char *sql);
int64_t count_rows(void); /* Counts the rows of all tables that have clients' data. */
const qd_store_stats *swept_stats(void);

/* Each of these runs one transaction. The put functions create the session if it is missing. */
qd_status make_session(const char *session, int64_t ttl_seconds);
qd_status get_session(const char *session, qd_session *out);
qd_status use_session(const char *session);
qd_status delete_session(const char *session);
qd_status put_record(qd_record_kind kind, const char *session, qd_record *record);
qd_status put_calibrator(const char *session, const char *name, const char *state);
qd_status get_record(qd_record_kind kind, const char *session, const char *name, qd_record *out);
qd_status delete_record(qd_record_kind kind, const char *session, const char *name);
qd_status append_history(const char *session, const char *name, const char *text);
qd_bytes history_of(const char *session, const char *name);
qd_status put_receipt(const char *session, const char *key, const char *body, const char *headers);
qd_status get_receipt(const char *session, const char *key, qd_receipt *out);

/* These write or check full-sized chunks, one in each transaction. A chunk's bytes are computed from its blob's id and
 * its index, so a chunk of the wrong blob is noticed. */
qd_status stage_blob(qd_lease *lease, int chunks, int64_t *blob);
qd_status check_blob(int64_t blob, int chunks);
qd_status put_weight(const char *session, const char *name, int chunks, int64_t *blob);

#endif
