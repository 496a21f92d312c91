/* The file of a SQLite store: checking that it is a quantd store, and locking it against other daemons. */
#ifndef QD_SERVER_STORE_DRIVERS_SQLITE_FILE_H
#define QD_SERVER_STORE_DRIVERS_SQLITE_FILE_H

#include "core/common.h"

#define QD_APPLICATION_ID 1903064164 /* The bytes "qntd", which mark a SQLite file as a quantd store. */

enum {
    QD_SQLITE_FILE_MODE = 0600, /* SQLite gives the -wal and -shm files the mode of the main file. */
    QD_SQLITE_FILES = 3,
};

typedef struct qd_file_identity {
    uint64_t device, inode;
} qd_file_identity;

typedef struct qd_sqlite_file {
    char *path; /* The path is absolute, so SQLite cannot mistake it for a URI. It is NULL for a store in memory. */
    int descriptor;
    int log_descriptor; /* -1 until the write-ahead log is first needed. */
    /* Only presence.c uses these. */
    bool is_noted;
    qd_file_identity identities[QD_SQLITE_FILES];
    uint8_t first_bytes[20]; /* These include the mark of WAL mode, which a backup lacks. No commit changes them. */
} qd_sqlite_file;

/* Opens or creates the file, and locks it against other daemons. A file of another program, or of a newer quantd, is
 * refused before SQLite opens it, so the refusal changes nothing on the disk. Release `file` even after a failure. */
qd_status qd_sqlite_claim(const char *path, qd_sqlite_file *file, qd_error *err);

/* Sets `file->path` alone, for a reader that does not claim the file. */
qd_status qd_sqlite_resolve(const char *path, qd_sqlite_file *file, qd_error *err);

/* Call this only after SQLite has closed the file. Closing any descriptor of a file drops all the POSIX locks that the
 * process has on that file, including SQLite's. */
void qd_sqlite_release(qd_sqlite_file *file);

qd_status qd_sqlite_check_version(const char *path, int64_t version, qd_error *err);

/* Checks that the file is a store that this quantd can read, without locking it. */
qd_status qd_sqlite_check_file(const char *path, qd_error *err);

/* A new descriptor for the write-ahead log, or -1 if there is none. */
int qd_sqlite_open_log(const qd_sqlite_file *file);

#endif
