#include "server/store/drivers/sqlite/space.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <malloc.h>
#include <stdio.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum {
    FRAME_BYTES = QD_SQLITE_PAGE_BYTES + 24, /* The log stores each page with a header of 24 bytes. */
    LOG_RESERVE = 2 << 20,
    LITTLE_SPACE = 32 << 20, /* With less disk free, the log is kept short to leave room for the main file. */
    SPARE_PAGES = 16,        /* The main file keeps this many spare, as even a deletion can split a page. */
    CHECKPOINT_FRAMES = 512,
    CHECKPOINT_WAIT_MS = 200, /* How long a checkpoint waits for open reads to finish. */
};

/* This avoids fstat, which also reads the file's times. Linux 6.13 and later then update the times at the very next
 * write, so every commit might have to flush the inode too. */
static int64_t size_of(int descriptor)
{
    const off_t end = lseek(descriptor, 0, SEEK_END);
    return end > 0 ? end : 0;
}

uint64_t qd_sqlite_size_on_disk(const qd_sqlite_space *space)
{
    return space->file ? (uint64_t)(size_of(space->file->descriptor) + size_of(space->file->log_descriptor)) : 0;
}

/* Extends a file with zeros, and returns false if there is no room. SQLite ignores zeros after the last page of a
 * database, and after the last frame of a log. */
static bool grow(int descriptor, int64_t size)
{
    const int64_t present = size_of(descriptor);
    if (present >= size)
        return true;
    int failure = EINTR;
    while (failure == EINTR)
        failure = posix_fallocate(descriptor, present, size - present);
    /* Some file systems keep a partial allocation after a failure. It is given back, since the store's other file may
     * need the space. */
    if (failure != 0 && ftruncate(descriptor, present) != 0)
        return false;
    return failure != ENOSPC && failure != EDQUOT && failure != EFBIG;
}

static bool grow_log(qd_sqlite_file *file, int64_t size)
{
    if (file->log_descriptor < 0)
        file->log_descriptor = qd_sqlite_open_log(file);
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

/* Runs a checkpoint: copies the log into the main file, so that the log can start again. A long read, such as a backup,
 * makes that fail, and each failure postpones the next try further. */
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
    /* `log_frames` and `next_checkpoint` both start at 0, so the first call always runs a checkpoint. That is needed
     * because a crash may have left any number of frames in the log. */
    if (space->log_frames >= space->next_checkpoint)
        empty_log(space, SQLITE_CHECKPOINT_RESTART);
    else if (space->log_frames >= LOG_RESERVE / FRAME_BYTES && qd_sqlite_is_short_of_space(space))
        empty_log(space, size_of(space->file->log_descriptor) > INT64_C(2) * LOG_RESERVE ? SQLITE_CHECKPOINT_TRUNCATE
                                                                                         : SQLITE_CHECKPOINT_RESTART);
    /* The log grows by multiples of LOG_RESERVE, so that few transactions need to ask the file system for space. */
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
        /* free() does not return blocks as small as a database page to the system; malloc_trim does. */
        if (has_shrunk)
            malloc_trim(0);
        return true;
    }
    /* A transaction that ran out of space has left the log file taking up whatever space the disk had. */
    const bool is_bloated = space->was_full && size_of(space->file->log_descriptor) > LOG_RESERVE;
    space->was_full = false;
    if (!has_shrunk && !is_bloated)
        return true;
    const bool is_trimmed = empty_log(space, SQLITE_CHECKPOINT_TRUNCATE);
    qd_sqlite_prepare_log(space);
    return is_trimmed;
}
