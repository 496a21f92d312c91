#include "server/store/drivers/sqlite/presence.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

static const char *const suffixes[QD_SQLITE_FILES] = {"", "-wal", "-shm"};

/* This asks for the inode alone. Reading a file's times would make Linux 6.13 and later update them at the next write,
 * so that every commit had to flush the inode too. */
static qd_file_identity identify(const qd_sqlite_file *file, const char *suffix)
{
    char path[PATH_MAX + 8];
    snprintf(path, sizeof path, "%s%s", file->path, suffix);
    struct statx facts;
    if (statx(AT_FDCWD, path, 0, STATX_INO, &facts) != 0)
        return (qd_file_identity){0};
    return (qd_file_identity){makedev(facts.stx_dev_major, facts.stx_dev_minor), facts.stx_ino};
}

void qd_sqlite_note_files(qd_sqlite_file *file)
{
    for (size_t i = 0; i < QD_SQLITE_FILES; i++)
        file->identities[i] = identify(file, suffixes[i]);
    if (file->log_descriptor < 0)
        file->log_descriptor = qd_sqlite_open_log(file);
    if (file->log_descriptor >= 0)
        flock(file->log_descriptor, LOCK_EX | LOCK_NB); /* For qd_sqlite_claim in another daemon. */
    file->is_noted = pread(file->descriptor, file->first_bytes, sizeof file->first_bytes, 0) > 0;
}

bool qd_sqlite_is_overwritten(const qd_sqlite_file *file)
{
    uint8_t bytes[sizeof file->first_bytes] = {0};
    return file->is_noted && pread(file->descriptor, bytes, sizeof bytes, 0) >= 0 &&
           memcmp(bytes, file->first_bytes, sizeof bytes) != 0;
}

qd_status qd_sqlite_check_presence(const qd_sqlite_file *file, qd_error *err)
{
    for (size_t i = 0; file->is_noted && i < QD_SQLITE_FILES; i++) {
        const qd_file_identity found = identify(file, suffixes[i]), noted = file->identities[i];
        if (found.device != noted.device || found.inode != noted.inode)
            return qd_fail(
                err, QD_UNAVAILABLE, NULL,
                "the store's %s%sfile was removed or replaced while quantd ran; put it back, or restart quantd",
                suffixes[i], i > 0 ? " " : "");
    }
    if (qd_sqlite_is_overwritten(file))
        return qd_fail(err, QD_UNAVAILABLE, NULL, "the store's file was overwritten while quantd ran; restart quantd");
    return QD_OK;
}
