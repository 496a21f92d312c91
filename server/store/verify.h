/* Reads a whole store, and compares it with its checksums. */
#ifndef QD_SERVER_STORE_VERIFY_H
#define QD_SERVER_STORE_VERIFY_H

#include "server/store/drivers/driver.h"
#include "server/store/options.h"

/* Checks one snapshot, and changes nothing, so daemons may be using the store. Damage gives QD_INTERNAL. */
qd_status qd_verify(qd_database *database, qd_verification *verification, qd_error *err);

#endif
