#include "server/store/drivers/sqlite_file.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <sqlite3.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "server/store/drivers/driver.h"

/* A database file's header is 25 big-endian words. These are the places of two of them, from SQLite's file format. */
enum { HEADER_WORDS = 25, USER_VERSION_AT = 15, APPLICATION_ID_AT = 17 };
static const char magic[] = "SQLite format 3";

qd_status qd_sqlite_check_version(const char *path, int64_t version, qd_error *err)
{
    if (version >= 0 && version <= QD_SCHEMA_VERSION)
        return QD_OK;
    return qd_fail(err, QD_CONFLICT, NULL,
                   "the store '%s' was written by a newer quantd (schema version %" PRId64
                   ", and this one knows %d); upgrade quantd, or name another file",
                   path, version, QD_SCHEMA_VERSION);
}

static qd_status check_header(int descriptor, const char *path, bool may_be_empty, qd_error *err)
{
    uint32_t header[HEADER_WORDS];
    const ssize_t size = pread(descriptor, header, sizeof header, 0);
    if (size < 0)
        return qd_fail(err, QD_UNAVAILABLE, NULL, "the store '%s' cannot be read: %s", path, strerror(errno));
    if (size == 0 && may_be_empty)
        return QD_OK;
    if ((size_t)size < sizeof header || memcmp(header, magic, sizeof magic) != 0 ||
        be32toh(header[APPLICATION_ID_AT]) != QD_APPLICATION_ID)
        return qd_fail(err, QD_CONFLICT, NULL, "'%s' is not a quantd store, and was left as it is; name another file",
                       path);
    return qd_sqlite_check_version(path, be32toh(header[USER_VERSION_AT]), err);
}

qd_status qd_sqlite_claim(const char *path, qd_sqlite_file *file, qd_error *err)
{
    file->descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0644);
    if (file->descriptor < 0)
        return qd_fail(err, QD_UNAVAILABLE, NULL,
                       "the store '%s' cannot be written (%s); name a file in a directory that this user may write to",
                       path, strerror(errno));
    struct stat facts;
    if (fstat(file->descriptor, &facts) != 0 || !S_ISREG(facts.st_mode))
        return qd_fail(err, QD_INVALID, NULL, "the store '%s' is not a regular file; name a file, or 'memory'", path);
    /* flock does not interfere with the POSIX locks that SQLite takes, and the kernel releases it even after a kill. */
    if (flock(file->descriptor, LOCK_EX | LOCK_NB) != 0) {
        if (errno != EWOULDBLOCK)
            return qd_fail(err, QD_UNAVAILABLE, NULL, "the store '%s' cannot be locked: %s", path, strerror(errno));
        return qd_fail(err, QD_CONFLICT, NULL,
                       "the store '%s' is in use by another quantd; stop that one, name another file, or share a "
                       "PostgreSQL database",
                       path);
    }
    QD_TRY(check_header(file->descriptor, path, true, err));
    file->path = realpath(path, NULL);
    if (!file->path)
        return qd_fail(err, QD_UNAVAILABLE, NULL, "the store '%s' cannot be found: %s", path, strerror(errno));
    return QD_OK;
}

void qd_sqlite_release(qd_sqlite_file *file)
{
    if (file->log_descriptor >= 0)
        close(file->log_descriptor);
    if (file->descriptor >= 0)
        close(file->descriptor);
    free(file->path);
}

static qd_status cannot_write_backup(const char *destination, qd_error *err)
{
    return qd_fail(err, QD_UNAVAILABLE, NULL, "the backup '%s' cannot be written: %s", destination, strerror(errno));
}

/* VACUUM INTO copies one consistent snapshot, even while a daemon writes, and leaves out the free pages. */
static qd_status copy_snapshot(const char *path, const char *copy, qd_error *err)
{
    char source[PATH_MAX], target[PATH_MAX];
    if (!realpath(path, source) || !realpath(copy, target))
        return cannot_write_backup(copy, err);
    sqlite3 *handle = NULL;
    sqlite3_stmt *statement = NULL;
    qd_status status = QD_OK;
    if (sqlite3_open_v2(source, &handle, SQLITE_OPEN_READWRITE, NULL) != SQLITE_OK ||
        sqlite3_busy_timeout(handle, 10000) != SQLITE_OK ||
        sqlite3_prepare_v2(handle, "VACUUM INTO ?", -1, &statement, NULL) != SQLITE_OK ||
        sqlite3_bind_text(statement, 1, target, -1, SQLITE_STATIC) != SQLITE_OK ||
        sqlite3_step(statement) != SQLITE_DONE)
        status =
            qd_fail(err, QD_UNAVAILABLE, NULL, "the store '%s' cannot be copied: %s", path, sqlite3_errmsg(handle));
    sqlite3_finalize(statement);
    sqlite3_close(handle);
    return status;
}

static bool sync_directory_of(const char *path)
{
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    const int directory = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (directory < 0)
        return false;
    const bool is_synced = fsync(directory) == 0;
    close(directory);
    return is_synced;
}

static qd_status check_source(const char *path, mode_t *mode, qd_error *err)
{
    const int source = open(path, O_RDONLY | O_CLOEXEC);
    if (source < 0)
        return qd_fail(err, QD_UNAVAILABLE, NULL, "the store '%s' cannot be read: %s", path, strerror(errno));
    struct stat facts;
    *mode = fstat(source, &facts) == 0 ? facts.st_mode & 0666 : 0600;
    const qd_status status = check_header(source, path, false, err);
    close(source);
    return status;
}

/* The copy is written under a temporary name and renamed once it is on the disk, so `destination` is never partial. */
qd_status qd_sqlite_backup(const char *path, const char *destination, qd_error *err)
{
    mode_t mode = 0;
    QD_TRY(check_source(path, &mode, err));
    if (access(destination, F_OK) == 0)
        return qd_fail(err, QD_CONFLICT, NULL, "the backup '%s' already exists; name a new file", destination);

    char partial[PATH_MAX + 16];
    snprintf(partial, sizeof partial, "%s.partial-XXXXXX", destination);
    const int copy = mkostemp(partial, O_CLOEXEC);
    if (copy < 0)
        return cannot_write_backup(destination, err);
    qd_status status = copy_snapshot(path, partial, err);
    if (status == QD_OK && (fchmod(copy, mode) != 0 || fsync(copy) != 0 || rename(partial, destination) != 0 ||
                            !sync_directory_of(destination)))
        status = cannot_write_backup(destination, err);
    close(copy);
    if (status != QD_OK)
        unlink(partial);
    return status;
}
