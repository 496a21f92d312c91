/* The client behind --health-check, which lets a container image check the daemon without shipping curl. */
#ifndef QD_SERVER_HEALTH_CHECK_H
#define QD_SERVER_HEALTH_CHECK_H

#include "core/common.h"

/* Returns QD_OK if the daemon at `host_and_port`, written as for --listen, answers /readyz with 200. */
qd_status qd_health_check(const char *host_and_port, bool uses_tls, qd_error *err);

#endif
