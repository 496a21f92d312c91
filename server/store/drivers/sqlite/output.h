/* Lets SQLite write a new database to a file that is already open. SQLite itself opens files only by name, and puts a
 * journal beside them, so an interrupted backup would leave both behind. */
#ifndef QD_SERVER_STORE_DRIVERS_SQLITE_OUTPUT_H
#define QD_SERVER_STORE_DRIVERS_SQLITE_OUTPUT_H

#include <sqlite3.h>

typedef struct qd_sqlite_output {
    sqlite3_vfs vfs;
    char vfs_name[32];
    char uri[64]; /* Give this to SQLite as the database's name. */
    int descriptor;
    int failure; /* The errno of a read or write that has failed, or 0. */
} qd_sqlite_output;

/* `descriptor` is borrowed, and the caller syncs it. `output` must stay in place until it is closed. */
void qd_sqlite_output_open(qd_sqlite_output *output, int descriptor);
void qd_sqlite_output_close(qd_sqlite_output *output);

#endif
