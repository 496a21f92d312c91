#include "server/store/drivers/sqlite_file.h"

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

#include "server/store/drivers/schema.h"

/* The size of a database file's header and the offsets of two fields, from SQLite's file format. */
enum { HEADER_BYTES = 100, USER_VERSION_AT = 60, APPLICATION_ID_AT = 68 };
static const char magic[] = "SQLite format 3";

static int64_t read_big_endian(const uint8_t *bytes)
{
    return (int64_t)bytes[0] << 24 | bytes[1] << 16 | bytes[2] << 8 | bytes[3];
}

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
    uint8_t header[HEADER_BYTES];
    const ssize_t size = pread(descriptor, header, sizeof header, 0);
    if (size < 0)
        return qd_fail(err, QD_UNAVAILABLE, NULL, "the store '%s' cannot be read: %s", path, strerror(errno));
    if (size == 0 && may_be_empty)
        return QD_OK;
    if (size < HEADER_BYTES || memcmp(header, magic, sizeof magic) != 0 ||
        read_big_endian(header + APPLICATION_ID_AT) != QD_APPLICATION_ID)
        return qd_fail(err, QD_CONFLICT, NULL, "'%s' is not a quantd store, and was left as it is; name another file",
                       path);
    return qd_sqlite_check_version(path, read_big_endian(header + USER_VERSION_AT), err);
}

static qd_status check_and_lock(qd_sqlite_file *file, const char *path, qd_error *err)
{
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

qd_status qd_sqlite_claim(const char *path, qd_sqlite_file *out, qd_error *err)
{
    *out = (qd_sqlite_file){.descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0644), .log_descriptor = -1};
    if (out->descriptor < 0)
        return qd_fail(err, QD_UNAVAILABLE, NULL,
                       "the store '%s' cannot be written (%s); name a file in a directory that this user may write to",
                       path, strerror(errno));
    const qd_status status = check_and_lock(out, path, err);
    if (status != QD_OK)
        qd_sqlite_release(out);
    return status;
}

void qd_sqlite_release(qd_sqlite_file *file)
{
    if (file->log_descriptor >= 0)
        close(file->log_descriptor);
    if (file->descriptor >= 0)
        close(file->descriptor);
    free(file->path);
    *file = (qd_sqlite_file){.descriptor = -1, .log_descriptor = -1};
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
