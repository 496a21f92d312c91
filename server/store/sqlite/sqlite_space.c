#include "server/store/sqlite/sqlite_space.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <malloc.h>
#include <stdio.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum {
    FRAME_BYTES = QD_SQLITE_PAGE_BYTES + 24, /* A page in the log. */
    LOG_RESERVE = 2 << 20,
    LITTLE_SPACE = 32 << 20, /* With less free, the log must not take what the main file needs. */
    SPARE_PAGES = 16,        /* Even a deletion can split a page. */
    CHECKPOINT_FRAMES = 512,
    CHECKPOINT_WAIT_MS = 200, /* For readers to finish. */
};

/* Not by fstat: once a file's times have been read, Linux 6.13 and later update them at the very next write, and each
 * commit may then flush the inode too. */
static int64_t size_of(int descriptor)
{
    const off_t end = lseek(descriptor, 0, SEEK_END);
    return end > 0 ? end : 0;
}

/* SQLite ignores zeros after the last page of a database, and after the last frame of a log. */
static bool grow(int descriptor, int64_t size)
{
    const int64_t present = size_of(descriptor);
    if (present >= size)
        return true;
    int failure = EINTR;
    while (failure == EINTR)
        failure = posix_fallocate(descriptor, present, size - present);
    /* Some file systems keep what they could get, which is of more use to the other file. */
    if (failure != 0 && ftruncate(descriptor, present) != 0)
        return false;
    return failure != ENOSPC && failure != EDQUOT && failure != EFBIG;
}

static bool grow_log(qd_sqlite_file *file, int64_t size)
{
    if (file->log_descriptor < 0) {
        char path[PATH_MAX + 8];
        snprintf(path, sizeof path, "%s-wal", file->path);
        file->log_descriptor = open(path, O_RDWR | O_CLOEXEC);
    }
    return file->log_descriptor >= 0 && grow(file->log_descriptor, size);
}

static int note_log_size(void *state, sqlite3 *handle, const char *schema, int frames)
{
    (void)handle;
    (void)schema;
    ((qd_sqlite_space *)state)->log_frames = frames;
    return SQLITE_OK;
}

void qd_sqlite_watch_log(qd_sqlite_space *space)
{
    sqlite3_wal_hook(space->handle, note_log_size, space);
}

/* Copies the log into the main file, and lets it begin again. A reader that stays long, such as a backup, prevents
 * that; the tries then grow further apart. */
static bool empty_log(qd_sqlite_space *space, int mode)
{
    sqlite3_busy_timeout(space->handle, CHECKPOINT_WAIT_MS);
    const bool is_empty = sqlite3_wal_checkpoint_v2(space->handle, "main", mode, NULL, NULL) == SQLITE_OK;
    sqlite3_busy_timeout(space->handle, QD_SQLITE_BUSY_MS);
    if (is_empty)
        space->log_frames = 0;
    space->next_checkpoint = space->log_frames + space->log_frames / 2 + CHECKPOINT_FRAMES;
    return is_empty;
}

bool qd_sqlite_is_short_of_space(const qd_sqlite_space *space)
{
    struct statvfs disk;
    return space->file && fstatvfs(space->file->descriptor, &disk) == 0 && disk.f_blocks > 0 &&
           disk.f_bavail * disk.f_frsize < LITTLE_SPACE;
}

void qd_sqlite_prepare_log(qd_sqlite_space *space)
{
    if (!space->file)
        return;
    /* True at the first call, when a crash may have left any number of frames. */
    if (space->log_frames >= space->next_checkpoint)
        empty_log(space, SQLITE_CHECKPOINT_RESTART);
    else if (space->log_frames >= LOG_RESERVE / FRAME_BYTES && qd_sqlite_is_short_of_space(space))
        empty_log(space, size_of(space->file->log_descriptor) > INT64_C(2) * LOG_RESERVE ? SQLITE_CHECKPOINT_TRUNCATE
                                                                                         : SQLITE_CHECKPOINT_RESTART);
    /* In whole reserves, so that the file system is seldom asked. */
    const size_t reserves = qd_divide_up((size_t)space->log_frames * FRAME_BYTES, LOG_RESERVE) + 1;
    if (grow_log(space->file, (int64_t)reserves * LOG_RESERVE))
        return;
    space->was_full = true;
    if (space->log_frames > 0)
        empty_log(space, SQLITE_CHECKPOINT_RESTART);
}

bool qd_sqlite_make_room(qd_sqlite_space *space, int64_t pages)
{
    const int64_t size = (pages + SPARE_PAGES) * QD_SQLITE_PAGE_BYTES;
    const bool has_room = grow(space->file->descriptor, size);
    space->was_full |= !has_room;
    return has_room;
}

bool qd_sqlite_trim(qd_sqlite_space *space, bool has_shrunk)
{
    if (!space->file) {
#ifdef __GLIBC__
        /* Pages in memory are too small for free() to return them to the system. */
        if (has_shrunk)
            malloc_trim(0);
#endif
        return true;
    }
    /* A transaction that failed for lack of space leaves the log as long as it could get. */
    const bool is_bloated = space->was_full && size_of(space->file->log_descriptor) > LOG_RESERVE;
    space->was_full = false;
    if (!has_shrunk && !is_bloated)
        return true;
    const bool is_trimmed = empty_log(space, SQLITE_CHECKPOINT_TRUNCATE);
    qd_sqlite_prepare_log(space);
    return is_trimmed;
}
