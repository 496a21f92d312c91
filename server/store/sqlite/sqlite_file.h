/* A SQLite store as files: whose they are, who owns them, and their copies. */
#ifndef QD_SERVER_STORE_SQLITE_SQLITE_FILE_H
#define QD_SERVER_STORE_SQLITE_SQLITE_FILE_H

#include "core/common.h"

#define QD_APPLICATION_ID 1903064164 /* "qntd" */

typedef struct qd_sqlite_file {
    char *path; /* Absolute, so that SQLite cannot take it for a URI. NULL for a store in memory. */
    int descriptor;
    int log_descriptor; /* -1 until the write-ahead log is first needed. */
} qd_sqlite_file;

/* Opens or creates the file, locks it against other daemons, and refuses one that is not a store of this version or an
 * older one. SQLite has not seen it by then, so a refusal leaves no trace. */
qd_status qd_sqlite_claim(const char *path, qd_sqlite_file *out, qd_error *err);

/* Only once SQLite has closed it: closing any descriptor drops all of the process's POSIX locks on a file. */
void qd_sqlite_release(qd_sqlite_file *file);

qd_status qd_sqlite_check_version(const char *path, int64_t version, qd_error *err);

qd_status qd_sqlite_backup(const char *path, const char *destination, qd_error *err);

#endif
