/* Leases, which keep the sweeper from deleting blobs that a call is reading or writing. A lease has a row in the table
 * `holds` for each of its blobs. On PostgreSQL the rows expire unless they are renewed, which frees the blobs of a
 * replica that has died. leases.c also implements the lease functions of api/store.h. */
#ifndef QD_SERVER_STORE_TABLES_LEASES_H
#define QD_SERVER_STORE_TABLES_LEASES_H

#include "api/store.h"

/* Deletes the leases that have ended and, on PostgreSQL, renews those that are due. Only the sweeper may call this. */
qd_status qd_update_leases(qd_store *store, qd_error *err);

/* Frees the memory of all leases, once the sweeper has stopped. */
void qd_free_leases(qd_store *store);

#endif
