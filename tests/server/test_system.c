#include <criterion/criterion.h>
#include <ftw.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>

#include "server/resources/system.h"

static char mount[] = "/tmp/quantd-groups-XXXXXX";

static void make_mount(void)
{
    cr_assert_not_null(mkdtemp(mount));
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place)
{
    (void)facts, (void)kind, (void)place;
    return remove(path);
}

static void remove_mount(void)
{
    nftw(mount, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

TestSuite(control_groups, .init = make_mount, .fini = remove_mount);

/* The parent of `group` must exist. */
static void set_limit(const char *group, const char *name, const char *text)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", mount, group);
    mkdir(path, 0700);
    snprintf(path, sizeof path, "%s/%s/%s", mount, group, name);
    FILE *file = fopen(path, "w");
    cr_assert(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static void check(char *memberships, uint64_t cpus, uint64_t memory)
{
    qd_resources resources = {.cpus = 16, .memory = 9000};
    FILE *file = fmemopen(memberships, strlen(memberships), "r");
    qd_fit_control_groups(file, mount, &resources);
    fclose(file);
    cr_assert(resources.cpus == cpus && resources.memory == memory, "%s", memberships);
}

Test(control_groups, the_lowest_limit_above_a_service_counts)
{
    set_limit("slice", "cpu.max", "250000 100000\n");
    set_limit("slice", "memory.max", "5000\n");
    set_limit("slice/unit", "cpu.max", "max 100000\n");
    set_limit("slice/unit", "memory.max", "2000\n");
    check("0::/slice/unit\n", 3, 2000);
    check("0::/slice/other\n", 3, 5000);
    check("0::/\n", 16, 9000);
    check("unreadable\n", 16, 9000);
}

Test(control_groups, a_container_sees_its_own_at_the_top)
{
    set_limit("memory", "memory.limit_in_bytes", "4000\n");
    set_limit("cpu,cpuacct", "cpu.cfs_quota_us", "50000\n");
    set_limit("cpu,cpuacct", "cpu.cfs_period_us", "100000\n");
    check("5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n1:name=systemd:/docker/abc\n", 1, 4000);
    set_limit("", "memory.max", "3000\n");
    check("0::/\n", 16, 3000);
    check("0::/docker/abc\n", 16, 3000);
}
