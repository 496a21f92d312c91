#include "server/store/drivers/sqlite/file.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>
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

static bool is_on_nfs(int descriptor)
{
    struct statfs disk;
    return fstatfs(descriptor, &disk) == 0 && disk.f_type == NFS_SUPER_MAGIC;
}

/* SQLite never locks a file's first byte, so a POSIX lock there is one on the whole file. */
static bool has_whole_file_lock(int descriptor)
{
    struct flock probe = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_len = 1};
    return fcntl(descriptor, F_GETLK, &probe) == 0 && probe.l_type != F_UNLCK;
}

/* On a local disk flock does not interfere with SQLite's POSIX locks, and the kernel releases it even after a kill. NFS
 * and SMB turn it into a POSIX lock on the whole file, and SQLite would then only say that the database is locked. */
static qd_status lock(int descriptor, const char *path, qd_error *err)
{
    const int failure = flock(descriptor, LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
    if (failure == EWOULDBLOCK)
        return qd_fail(err, QD_CONFLICT, NULL,
                       "the store '%s' is in use by another quantd; stop that one, name another file, or share a "
                       "PostgreSQL database",
                       path);
    if (failure != 0 ? is_on_nfs(descriptor) : has_whole_file_lock(descriptor))
        return qd_fail(err, QD_UNAVAILABLE, NULL,
                       "the store '%s' cannot be locked as SQLite needs, as happens on NFS and other network file "
                       "systems; name a file on a local disk, or use PostgreSQL",
                       path);
    if (failure != 0)
        return qd_fail(err, QD_UNAVAILABLE, NULL, "the store '%s' cannot be locked: %s", path, strerror(failure));
    return QD_OK;
}

/* If the store was replaced under a daemon, that daemon's lock is on the old file, but it still uses the log that lies
 * beside the new one. So it locks the log too. */
static qd_status check_log_is_free(const char *path, const qd_sqlite_file *file, qd_error *err)
{
    const int descriptor = qd_sqlite_open_log(file);
    if (descriptor < 0)
        return QD_OK;
    const qd_status status = lock(descriptor, path, err);
    close(descriptor);
    return status;
}

int qd_sqlite_open_log(const qd_sqlite_file *file)
{
    char path[PATH_MAX + 8];
    snprintf(path, sizeof path, "%s-wal", file->path);
    return open(path, O_RDWR | O_CLOEXEC);
}

qd_status qd_sqlite_resolve(const char *path, qd_sqlite_file *file, qd_error *err)
{
    file->path = realpath(path, NULL);
    if (!file->path)
        return qd_fail(err, QD_UNAVAILABLE, NULL, "the store '%s' cannot be found: %s", path, strerror(errno));
    return QD_OK;
}

qd_status qd_sqlite_claim(const char *path, qd_sqlite_file *file, qd_error *err)
{
    file->descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, QD_SQLITE_FILE_MODE);
    if (file->descriptor < 0)
        return qd_fail(err, QD_UNAVAILABLE, NULL,
                       "the store '%s' cannot be written (%s); name a file in a directory that this user may write to",
                       path, strerror(errno));
    struct stat facts;
    if (fstat(file->descriptor, &facts) != 0 || !S_ISREG(facts.st_mode))
        return qd_fail(err, QD_INVALID, NULL, "the store '%s' is not a regular file; name a file, or 'memory'", path);
    QD_TRY(lock(file->descriptor, path, err));
    QD_TRY(check_header(file->descriptor, path, true, err));
    QD_TRY(qd_sqlite_resolve(path, file, err));
    return check_log_is_free(path, file, err);
}

void qd_sqlite_release(qd_sqlite_file *file)
{
    if (file->log_descriptor >= 0)
        close(file->log_descriptor);
    if (file->descriptor >= 0)
        close(file->descriptor);
    free(file->path);
}

qd_status qd_sqlite_check_file(const char *path, qd_error *err)
{
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return qd_fail(err, QD_UNAVAILABLE, NULL, "the store '%s' cannot be read: %s", path, strerror(errno));
    const qd_status status = check_header(descriptor, path, false, err);
    close(descriptor);
    return status;
}
