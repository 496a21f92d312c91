/* Copies a SQLite store to a new file. */
#ifndef QD_SERVER_STORE_DRIVERS_SQLITE_BACKUP_H
#define QD_SERVER_STORE_DRIVERS_SQLITE_BACKUP_H

#include "core/common.h"

/* A daemon may be using the store. `destination` appears only once it is whole, and never replaces a file. */
qd_status qd_sqlite_backup(const char *path, const char *destination, qd_error *err);

#endif
