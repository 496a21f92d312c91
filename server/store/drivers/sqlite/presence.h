/* Notices that a store's files were removed or replaced while the daemon has them open. SQLite would go on committing
 * to them, and no later start would find those commits. */
#ifndef QD_SERVER_STORE_DRIVERS_SQLITE_PRESENCE_H
#define QD_SERVER_STORE_DRIVERS_SQLITE_PRESENCE_H

#include "server/store/drivers/sqlite/file.h"

/* Records which files have the store's names. Call this once, after the writing connection has opened all three. */
void qd_sqlite_note_files(qd_sqlite_file *file);

/* Gives QD_UNAVAILABLE unless those files are still in place. It passes until they have been recorded. */
qd_status qd_sqlite_check_presence(const qd_sqlite_file *file, qd_error *err);

/* Whether the main file has been emptied or written over where it stands, as by `cp`. */
bool qd_sqlite_is_overwritten(const qd_sqlite_file *file);

#endif
