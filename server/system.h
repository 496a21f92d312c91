/* What the process asks of the machine: the time, its share of CPUs and memory, and small files. */
#ifndef QD_SERVER_SYSTEM_H
#define QD_SERVER_SYSTEM_H

#include "core/common.h"

/* Seconds on a clock that never goes back. Always above 0. */
double qd_seconds(void);

/* Both heed a container's limits. */
size_t qd_usable_cpus(void);
uint64_t qd_usable_memory(void);

/* Raises the limit on open files as far as `wanted` if it can, and returns the limit. */
uint64_t qd_raise_file_limit(uint64_t wanted);

/* Reads a file of up to 1 MiB as text, which the caller frees. `flag` names it in an error. */
qd_status qd_read_small_file(const char *path, const char *flag, char **out, qd_error *err);

#endif
