#include "server/store/drivers/sqlite/output.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef struct open_file {
    sqlite3_file base;
    qd_sqlite_output *output; /* NULL for the journal, which keeps nothing: a failed copy is dropped whole. */
} open_file;

static qd_sqlite_output *output_of(sqlite3_file *file)
{
    return ((open_file *)file)->output;
}

static int fail(qd_sqlite_output *output)
{
    output->failure = errno;
    return SQLITE_IOERR;
}

static int read_at(sqlite3_file *file, void *out, int size, sqlite3_int64 offset)
{
    qd_sqlite_output *output = output_of(file);
    const ssize_t count = output ? pread(output->descriptor, out, (size_t)size, offset) : 0;
    if (count < 0)
        return fail(output);
    memset((char *)out + count, 0, (size_t)(size - count));
    return count == size ? SQLITE_OK : SQLITE_IOERR_SHORT_READ;
}

static int write_at(sqlite3_file *file, const void *bytes, int size, sqlite3_int64 offset)
{
    qd_sqlite_output *output = output_of(file);
    for (ssize_t done = 0; output && done < size;) {
        const ssize_t count =
            pwrite(output->descriptor, (const char *)bytes + done, (size_t)(size - done), offset + done);
        if (count < 0)
            return fail(output);
        done += count;
    }
    return SQLITE_OK;
}

static int truncate_to(sqlite3_file *file, sqlite3_int64 size)
{
    qd_sqlite_output *output = output_of(file);
    return !output || ftruncate(output->descriptor, size) == 0 ? SQLITE_OK : fail(output);
}

static int measure(sqlite3_file *file, sqlite3_int64 *size)
{
    qd_sqlite_output *output = output_of(file);
    *size = output ? lseek(output->descriptor, 0, SEEK_END) : 0;
    return *size >= 0 ? SQLITE_OK : fail(output);
}

/* This answers SQLITE_OK to a close, and 0 to the questions about the device, which asks for SQLite's defaults. */
static int give_zero(sqlite3_file *file)
{
    (void)file;
    return 0;
}

/* No other process can reach the file, so it needs no locks, and its owner syncs it. */
static int skip(sqlite3_file *file, int argument)
{
    (void)file;
    (void)argument;
    return SQLITE_OK;
}

static int check_lock(sqlite3_file *file, int *is_locked)
{
    (void)file;
    *is_locked = 0;
    return SQLITE_OK;
}

static int control(sqlite3_file *file, int operation, void *argument)
{
    (void)file;
    (void)operation;
    (void)argument;
    return SQLITE_NOTFOUND;
}

static const sqlite3_io_methods methods = {
    .iVersion = 1,
    .xClose = give_zero,
    .xRead = read_at,
    .xWrite = write_at,
    .xTruncate = truncate_to,
    .xSync = skip,
    .xFileSize = measure,
    .xLock = skip,
    .xUnlock = skip,
    .xCheckReservedLock = check_lock,
    .xFileControl = control,
    .xSectorSize = give_zero,
    .xDeviceCharacteristics = give_zero,
};

static int open_named(sqlite3_vfs *vfs, const char *name, sqlite3_file *file, int flags, int *granted)
{
    (void)name;
    *(open_file *)file = (open_file){{&methods}, flags & SQLITE_OPEN_MAIN_DB ? (qd_sqlite_output *)vfs : NULL};
    if (granted)
        *granted = flags;
    return SQLITE_OK;
}

static int delete_named(sqlite3_vfs *vfs, const char *name, int syncs)
{
    (void)vfs;
    (void)name;
    (void)syncs;
    return SQLITE_OK;
}

static int find_named(sqlite3_vfs *vfs, const char *name, int flags, int *exists)
{
    (void)vfs;
    (void)name;
    (void)flags;
    *exists = 0;
    return SQLITE_OK;
}

static int resolve_name(sqlite3_vfs *vfs, const char *name, int size, char *out)
{
    (void)vfs;
    snprintf(out, (size_t)size, "%s", name);
    return SQLITE_OK;
}

void qd_sqlite_output_open(qd_sqlite_output *output, int descriptor)
{
    /* The system's own functions remain for the clock and for random bytes. */
    *output = (qd_sqlite_output){.vfs = *sqlite3_vfs_find(NULL), .descriptor = descriptor};
    snprintf(output->vfs_name, sizeof output->vfs_name, "quantd-output-%d", descriptor);
    snprintf(output->uri, sizeof output->uri, "file:output?vfs=%s", output->vfs_name);
    output->vfs.zName = output->vfs_name;
    output->vfs.szOsFile = sizeof(open_file);
    output->vfs.xOpen = open_named;
    output->vfs.xDelete = delete_named;
    output->vfs.xAccess = find_named;
    output->vfs.xFullPathname = resolve_name;
    sqlite3_vfs_register(&output->vfs, 0);
}

void qd_sqlite_output_close(qd_sqlite_output *output)
{
    sqlite3_vfs_unregister(&output->vfs);
}
