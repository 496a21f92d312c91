/* What the process asks of the machine: the time, its share of CPUs and memory, and small files. */
#ifndef QD_SERVER_RESOURCES_SYSTEM_H
#define QD_SERVER_RESOURCES_SYSTEM_H

#include <stdio.h>

#include "core/common.h"

/* Seconds on a clock that never goes back. Always above 0. */
double qd_seconds(void);

typedef struct qd_resources {
    uint64_t cpus;
    uint64_t memory; /* In bytes. */
} qd_resources;

/* The machine's, or less where a container, a systemd unit or a job scheduler sets a limit. */
qd_resources qd_usable_resources(void);

/* Lowers `resources` to the limits of the groups under `mount` that `memberships` lists, as /proc/self/cgroup does. */
void qd_fit_control_groups(FILE *memberships, const char *mount, qd_resources *resources);

/* Raises the limit on open files as far as `wanted` if it can, and returns the limit. */
uint64_t qd_raise_file_limit(uint64_t wanted);

/* Reads a file of up to 1 MiB as text, which the caller frees. `flag` names it in an error. */
qd_status qd_read_small_file(const char *path, const char *flag, char **out, qd_error *err);

#endif
