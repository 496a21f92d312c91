#include "server/resources/system.h"

#include <errno.h>
#include <limits.h>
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
static uint64_t read_limit(const char *folder, const char *name, size_t index)
{
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/%s", folder, name);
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

static void lower(uint64_t *amount, uint64_t limit, uint64_t unit)
{
    if (limit && unit)
        *amount = qd_min_size(*amount, qd_divide_up(limit, unit));
}

/* Each limit has one name in version 2 of control groups, and another in version 1. */
static void fit_group(const char *folder, qd_resources *resources)
{
    lower(&resources->cpus, read_limit(folder, "cpu.max", 0), read_limit(folder, "cpu.max", 1));
    lower(&resources->cpus, read_limit(folder, "cpu.cfs_quota_us", 0), read_limit(folder, "cpu.cfs_period_us", 0));
    lower(&resources->memory, read_limit(folder, "memory.max", 0), 1);
    lower(&resources->memory, read_limit(folder, "memory.limit_in_bytes", 0), 1);
}

void qd_fit_control_groups(FILE *memberships, const char *mount, qd_resources *resources)
{
    char line[PATH_MAX], folder[PATH_MAX];
    while (fgets(line, sizeof line, memberships)) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        const char *group = strsep(&rest, "\n");
        if (!group || snprintf(folder, sizeof folder, "%s/%s%s", mount, controllers, group) >= PATH_MAX)
            continue;
        /* The groups above bind it too. A container may see its own as the topmost, and none of the path. */
        for (char *end = folder + strlen(folder); end > folder + strlen(mount); end = strrchr(folder, '/')) {
            *end = '\0';
            fit_group(folder, resources);
        }
    }
}

qd_resources qd_usable_resources(void)
{
    cpu_set_t allowed;
    const long cpus =
        sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
    qd_resources resources = {
        .cpus = cpus > 0 ? (uint64_t)cpus : 1,
        .memory = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE),
    };
    FILE *memberships = fopen("/proc/self/cgroup", "re");
    if (memberships) {
        qd_fit_control_groups(memberships, "/sys/fs/cgroup", &resources);
        fclose(memberships);
    }
    return resources;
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
