/* The disk space of a SQLite store, as its writer manages it.
 *
 * On a full disk even a DELETE fails, since it goes through the write-ahead log first. Two rules prevent that: the log
 * is kept longer than its contents, and no commit is made until the main file has room for it. So the log can always
 * be emptied into the main file, and then has space of its own for a deletion. */
#ifndef QD_SERVER_STORE_SQLITE_SQLITE_SPACE_H
#define QD_SERVER_STORE_SQLITE_SQLITE_SPACE_H

#include <sqlite3.h>

#include "server/store/sqlite/sqlite_file.h"

#define QD_SQLITE_PAGE_BYTES 16384

enum { QD_SQLITE_BUSY_MS = 10000 };

typedef struct qd_sqlite_space {
    sqlite3 *handle;
    qd_sqlite_file *file; /* NULL for a reader and in memory. */
    int log_frames;       /* Since the log last began again. */
    int next_checkpoint;  /* In frames. */
    bool was_full;        /* Since the files were last trimmed. */
} qd_sqlite_space;

/* Takes over from SQLite's own checkpoints, which never catch up while readers overlap. */
void qd_sqlite_watch_log(qd_sqlite_space *space);

bool qd_sqlite_is_short_of_space(const qd_sqlite_space *space);

/* Before a transaction: empties the log if it is long or the disk is full, and sets its reserve aside. */
void qd_sqlite_prepare_log(qd_sqlite_space *space);

/* Before a commit: sets space aside for a main file of `pages`, or returns false. */
bool qd_sqlite_make_room(qd_sqlite_space *space, int64_t pages);

/* Outside a transaction: cuts both files to what they need, if there is cause. False if a reader was in the way. */
bool qd_sqlite_trim(qd_sqlite_space *space, bool has_shrunk);

#endif
