/* Opens, closes, backs up, verifies and measures a store. The server calls these functions; routes use only
 * api/store.h. */
#ifndef QD_SERVER_STORE_OPEN_H
#define QD_SERVER_STORE_OPEN_H

#include "api/store.h"
#include "server/store/options.h"

/* Opens or creates the store, migrates it, and starts its sweeper. A database that belongs to a newer quantd or to
 * another program is refused and left unchanged. An error's detail is one line, and never contains a password. */
qd_status qd_store_open(const qd_store_options *options, qd_store **out, qd_error *err);

void qd_store_close(qd_store *store); /* Accepts NULL. No transaction or lease may be open. */

/* Compares all that is stored at `location` with its checksums, and fails if any of it is damaged. It changes nothing,
 * so daemons may be using the store. */
qd_status qd_store_verify(const char *location, qd_verification *verification, qd_error *err);

/* Copies the SQLite store at `location`, which a daemon may be using, to the new file `destination`. A damaged store is
 * refused. */
qd_status qd_store_backup(const char *location, const char *destination, qd_error *err);

const qd_store_stats *qd_store_get_stats(const qd_store *store); /* The figures go on changing. */

#endif
