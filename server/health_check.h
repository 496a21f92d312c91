/* --health-check, so that an image needs no HTTP client. */
#ifndef QD_SERVER_HEALTH_CHECK_H
#define QD_SERVER_HEALTH_CHECK_H

#include "server/http/address.h"

/* QD_OK if the daemon that listens on `address` answers /readyz with 200. */
qd_status qd_health_check(const qd_address *address, bool uses_tls, qd_error *err);

#endif
