/* A quick comparison of a kernel table with the scalar one, for a CPU, a hypervisor or a compiler that gets one of its
 * instructions wrong. tests/kernels has the thorough comparison. */
#ifndef QD_CORE_KERNELS_SELF_CHECK_H
#define QD_CORE_KERNELS_SELF_CHECK_H

#include "core/kernels/kernels.h"

/* Runs both tables on a few hundred values. Sets `*kernel` to the name of the first kernel whose results differ, or to
 * NULL. It fails only for lack of memory. */
qd_status qd_kernels_self_check(const qd_kernels *table, const char **kernel, qd_error *err);

#endif
