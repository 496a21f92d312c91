/* What the process asks of the operating system: its share of CPUs and memory, and small files. */
#ifndef QD_SERVER_RESOURCES_SYSTEM_H
#define QD_SERVER_RESOURCES_SYSTEM_H

#include <stdio.h>

#include "core/common.h"

typedef struct qd_resources {
    uint64_t cpus;
    uint64_t memory; /* In bytes. */
} qd_resources;

/* Returns the machine's CPUs and memory, or less if a container, a systemd unit or a job scheduler limits the
 * process. */
qd_resources qd_usable_resources(void);

/* Lowers `resources` to the limits of the control groups that `memberships` lists in the format of /proc/self/cgroup.
 * `mount` is the folder where the groups are mounted. */
void qd_fit_control_groups(FILE *memberships, const char *mount, qd_resources *resources);

/* Raises the limit on open files to `wanted`, or as near as is allowed. Returns the limit then in force. */
uint64_t qd_raise_file_limit(uint64_t wanted);

/* Reads a text file of up to 1 MiB into a string that the caller frees. Errors begin with `flag`. */
qd_status qd_read_small_file(const char *path, const char *flag, char **out, qd_error *err);

#endif
