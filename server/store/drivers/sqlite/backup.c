#include "server/store/drivers/sqlite/backup.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "server/store/drivers/sqlite/file.h"
#include "server/store/drivers/sqlite/output.h"

/* The copy while it is being written. */
typedef struct draft {
    int directory;
    int descriptor;
    char path[PATH_MAX + 16];
    bool is_named; /* If false, `path` is only the descriptor's entry in /proc. */
} draft;

static qd_status cannot_write(const char *destination, int cause, qd_error *err)
{
    if (cause == EEXIST)
        return qd_fail(err, QD_CONFLICT, NULL, "the backup '%s' already exists; name a new file", destination);
    return qd_fail(err, QD_UNAVAILABLE, NULL, "the backup '%s' cannot be written: %s", destination, strerror(cause));
}

/* A file without a name vanishes with the process, even after a kill. Some file systems, such as NFS, have none. */
static bool open_draft(const char *destination, draft *copy)
{
    snprintf(copy->path, sizeof copy->path, "%s", destination);
    copy->directory = open(dirname(copy->path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (copy->directory < 0)
        return false;
    if (access("/proc/self/fd", X_OK) == 0)
        copy->descriptor = openat(copy->directory, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, QD_SQLITE_FILE_MODE);
    if (copy->descriptor >= 0) {
        snprintf(copy->path, sizeof copy->path, "/proc/self/fd/%d", copy->descriptor);
        return true;
    }
    snprintf(copy->path, sizeof copy->path, "%s.partial-XXXXXX", destination);
    copy->descriptor = mkostemp(copy->path, O_CLOEXEC);
    copy->is_named = copy->descriptor >= 0;
    return copy->is_named;
}

static bool publish(const draft *copy, const char *destination)
{
    if (fsync(copy->descriptor) != 0)
        return false;
    /* Unlike a rename, a link never replaces a file. A file system without links leaves only the rename. */
    if (linkat(AT_FDCWD, copy->path, AT_FDCWD, destination, AT_SYMLINK_FOLLOW) != 0 &&
        (errno == EEXIST || !copy->is_named || rename(copy->path, destination) != 0))
        return false;
    return fsync(copy->directory) == 0;
}

/* VACUUM INTO copies one consistent snapshot, even while a daemon writes, and leaves out the free pages. */
static qd_status copy_snapshot(const char *path, const draft *copy, const char *destination, qd_error *err)
{
    char source[PATH_MAX];
    if (!realpath(path, source))
        return qd_fail(err, QD_UNAVAILABLE, NULL, "the store '%s' cannot be found: %s", path, strerror(errno));
    qd_sqlite_output output;
    qd_sqlite_output_open(&output, copy->descriptor);
    sqlite3 *handle = NULL;
    sqlite3_stmt *statement = NULL;
    qd_status status = QD_OK;
    if (sqlite3_open_v2(source, &handle, SQLITE_OPEN_READWRITE | SQLITE_OPEN_URI, NULL) != SQLITE_OK ||
        sqlite3_busy_timeout(handle, 10000) != SQLITE_OK ||
        sqlite3_prepare_v2(handle, "VACUUM INTO ?", -1, &statement, NULL) != SQLITE_OK ||
        sqlite3_bind_text(statement, 1, output.uri, -1, SQLITE_STATIC) != SQLITE_OK ||
        sqlite3_step(statement) != SQLITE_DONE)
        status =
            qd_fail(err, QD_UNAVAILABLE, NULL, "the store '%s' cannot be copied: %s", path, sqlite3_errmsg(handle));
    if (output.failure != 0)
        status = cannot_write(destination, output.failure, err);
    sqlite3_finalize(statement);
    sqlite3_close(handle);
    qd_sqlite_output_close(&output);
    return status;
}

qd_status qd_sqlite_check_destination(const char *destination, qd_error *err)
{
    return access(destination, F_OK) == 0 ? cannot_write(destination, EEXIST, err) : QD_OK;
}

qd_status qd_sqlite_backup(const char *path, const char *destination, qd_error *err)
{
    draft copy = {.descriptor = -1};
    qd_status status = open_draft(destination, &copy) ? copy_snapshot(path, &copy, destination, err)
                                                      : cannot_write(destination, errno, err);
    if (status == QD_OK && !publish(&copy, destination))
        status = cannot_write(destination, errno, err);
    if (copy.descriptor >= 0)
        close(copy.descriptor);
    if (copy.is_named)
        unlink(copy.path);
    if (copy.directory >= 0)
        close(copy.directory);
    return status;
}
