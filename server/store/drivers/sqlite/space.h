/* Manages the disk space of a SQLite store, for its writing connection. "The log" here is SQLite's write-ahead log.
 *
 * On a full disk even a DELETE fails, since it goes through the log first. Two rules prevent that: the log file is kept
 * longer than its contents, and no write but a removal (QD_ACCESS_REMOVE) is committed until the main file has room for
 * it. A checkpoint can therefore empty the log into the main file, and the emptied log has room for a deletion. */
#ifndef QD_SERVER_STORE_DRIVERS_SQLITE_SPACE_H
#define QD_SERVER_STORE_DRIVERS_SQLITE_SPACE_H

#include <sqlite3.h>

#include "server/store/drivers/sqlite/file.h"

#define QD_SQLITE_PAGE_BYTES 16384

enum { QD_SQLITE_BUSY_MS = 10000 };

typedef struct qd_sqlite_space {
    sqlite3 *handle;
    qd_sqlite_file *file; /* NULL for a reading connection, and for a store in memory. */
    int log_frames;       /* The pages written to the log since it was last emptied. */
    int next_checkpoint;  /* The log is emptied when `log_frames` reaches this. */
    bool was_full;        /* The disk has been full since the last qd_sqlite_trim. */
} qd_sqlite_space;

/* Starts tracking the log's size. This turns off SQLite's automatic checkpoints, which never manage to empty the log
 * while reads overlap. */
void qd_sqlite_watch_log(qd_sqlite_space *space);

/* The sizes of the main file and of the log together. 0 for a store in memory. */
uint64_t qd_sqlite_size_on_disk(const qd_sqlite_space *space);

bool qd_sqlite_is_short_of_space(const qd_sqlite_space *space);

/* Call this before a transaction. It tries to empty the log if the log is long or the disk is full or nearly so, and to
 * extend the log file to leave room for a deletion. A failure is not reported. */
void qd_sqlite_prepare_log(qd_sqlite_space *space);

/* Call this before a commit. It extends the main file to fit `pages`, and returns false if the disk is full. */
bool qd_sqlite_make_room(qd_sqlite_space *space, int64_t pages);

/* Call this outside a transaction. It truncates both files if the database has shrunk, or if a full disk has left the
 * log too long. Returns false if an open read prevented that. */
bool qd_sqlite_trim(qd_sqlite_space *space, bool has_shrunk);

#endif
