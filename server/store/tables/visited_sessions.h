/* Keeps sessions alive while long calls visit them. visited_sessions.c also implements the visit functions of
 * api/store.h. */
#ifndef QD_SERVER_STORE_TABLES_VISITED_SESSIONS_H
#define QD_SERVER_STORE_TABLES_VISITED_SESSIONS_H

#include "api/store.h"

/* Notes a use of every visited session in qd_uses, for the sweeper to save. */
qd_status qd_use_visited_sessions(qd_store *store, qd_error *err);

#endif
