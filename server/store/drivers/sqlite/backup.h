/* Copies a SQLite store to a new file. */
#ifndef QD_SERVER_STORE_DRIVERS_SQLITE_BACKUP_H
#define QD_SERVER_STORE_DRIVERS_SQLITE_BACKUP_H

#include "core/common.h"

/* Refuses a name that is taken, so that the caller need not read the store in vain. */
qd_status qd_sqlite_check_destination(const char *destination, qd_error *err);

/* A daemon may be using the store. `destination` appears only once it is whole, and never replaces a file. */
qd_status qd_sqlite_backup(const char *path, const char *destination, qd_error *err);

#endif
