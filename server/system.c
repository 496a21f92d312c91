#include "server/system.h"

#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum { LARGEST_SMALL_FILE = 1 << 20 };

double qd_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1 + (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* The number at `index` on the first line of a control group's file, or 0: "max" and -1 both mean no limit. */
static uint64_t read_limit(const char *path, size_t index)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return 0;
    char line[64];
    char *cursor = fgets(line, sizeof line, file);
    fclose(file);
    long long number = 0;
    for (size_t i = 0; cursor && i <= index; i++)
        number = strtoll(cursor, &cursor, 10);
    return number > 0 ? (uint64_t)number : 0;
}

static size_t within_quota(size_t cpus, uint64_t quota, uint64_t period)
{
    return quota && period ? qd_min_size(cpus, qd_divide_up(quota, period)) : cpus;
}

size_t qd_usable_cpus(void)
{
    cpu_set_t allowed;
    const long count =
        sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
    size_t cpus = count > 0 ? (size_t)count : 1;
    cpus = within_quota(cpus, read_limit("/sys/fs/cgroup/cpu.max", 0), read_limit("/sys/fs/cgroup/cpu.max", 1));
    return within_quota(cpus, read_limit("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", 0),
                        read_limit("/sys/fs/cgroup/cpu/cpu.cfs_period_us", 0));
}

uint64_t qd_usable_memory(void)
{
    static const char *const limits[] = {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"};
    uint64_t bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    for (size_t i = 0; i < QD_COUNT(limits); i++) {
        const uint64_t limit = read_limit(limits[i], 0);
        if (limit && limit < bytes)
            bytes = limit;
    }
    return bytes;
}

uint64_t qd_raise_file_limit(uint64_t wanted)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0)
        return wanted;
    const struct rlimit raised = {wanted < limit.rlim_max ? wanted : limit.rlim_max, limit.rlim_max};
    if (raised.rlim_cur > limit.rlim_cur && setrlimit(RLIMIT_NOFILE, &raised) == 0)
        return raised.rlim_cur;
    return limit.rlim_cur;
}

static qd_status read_text(FILE *file, const char *path, char *text, qd_error *err)
{
    if (!text)
        return qd_fail(err, QD_NO_MEMORY, NULL, "there is no memory to read %s", path);
    const size_t size = fread(text, 1, LARGEST_SMALL_FILE + 1, file);
    if (ferror(file))
        return qd_fail(err, QD_INVALID, NULL, "cannot read %s: %s", path, strerror(errno));
    if (size > LARGEST_SMALL_FILE || memchr(text, '\0', size))
        return qd_fail(err, QD_INVALID, NULL, "%s is not a text file of at most 1 MiB", path);
    text[size] = '\0';
    return QD_OK;
}

qd_status qd_read_small_file(const char *path, const char *flag, char **out, qd_error *err)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return qd_fail(err, QD_INVALID, flag, "cannot read %s: %s", path, strerror(errno));
    char *text = malloc(LARGEST_SMALL_FILE + 1);
    const qd_status status = read_text(file, path, text, err);
    fclose(file);
    if (status != QD_OK) {
        qd_prefix_error(err, "%s", flag);
        free(text);
        return status;
    }
    *out = text;
    return QD_OK;
}
