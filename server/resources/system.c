#include "server/resources/system.h"

#include <errno.h>
#include <limits.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { LARGEST_SMALL_FILE = 1 << 20 };

/* Returns the number at position `index` on the first line of a control group's file. Returns 0 for no limit, which is
 * a missing file, "max" or -1. */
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
        /* The limits of parent groups apply too, so each folder up to the mount is read. That also covers a container,
         * whose own group may appear at the top while the listed path does not exist. */
        for (char *end = folder + strlen(folder); end > folder + strlen(mount); end = strrchr(folder, '/')) {
            *end = '\0';
            fit_group(folder, resources);
        }
    }
}

qd_resources qd_usable_resources(void)
{
    cpu_set_t allowed;
    /* sched_getaffinity fails on a machine with more CPUs than a cpu_set_t holds, which is 1024. */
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

qd_status qd_read_small_file(const char *path, const char *flag, char **out, qd_error *err)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return qd_fail(err, QD_INVALID, flag, "cannot read %s: %s", path, strerror(errno));
    char *text = calloc(LARGEST_SMALL_FILE + 1, 1);
    const size_t size = text ? fread(text, 1, LARGEST_SMALL_FILE + 1, file) : 0;
    qd_status status = QD_OK;
    if (!text || ferror(file))
        status = qd_fail(err, QD_INVALID, flag, "cannot read %s: %s", path, strerror(errno));
    else if (size > LARGEST_SMALL_FILE || strlen(text) != size)
        status = qd_fail(err, QD_INVALID, flag, "%s is not a text file of at most 1 MiB", path);
    fclose(file);
    if (status == QD_OK)
        *out = text;
    else
        free(text);
    return status;
}
