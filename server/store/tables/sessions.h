/* The table `sessions`. A transaction works on one session at a time: entering a session loads its row into
 * `txn->session`, after saving the row that was there. sessions.c also implements the session functions of
 * api/store.h. */
#ifndef QD_SERVER_STORE_TABLES_SESSIONS_H
#define QD_SERVER_STORE_TABLES_SESSIONS_H

#include "server/store/transactions/sql.h"

/* Gives QD_NOT_FOUND if the session is missing or has expired. With `lock`, other writers of the session must wait. */
qd_status qd_enter_session(qd_txn *txn, const char *name, bool lock, qd_error *err);

/* Enters and locks a session even if it has expired, and postpones its expiry by any noted read or visit. If the
 * session has been deleted, `txn->session.id` is 0 afterwards. */
qd_status qd_enter_session_by_id(qd_txn *txn, int64_t id, qd_error *err);

/* Whether a call of this process is visiting the entered session. */
bool qd_is_session_visited(qd_txn *txn);

/* Adds to the stored bytes of the entered session, and of the whole store. `added_bytes` may be negative. */
void qd_resize_session(qd_txn *txn, int64_t added_bytes);
void qd_resize_receipts(qd_txn *txn, int64_t added_bytes); /* The same, for bytes that are receipts. */

/* Deletes the entered session by setting its name to NULL. The sweeper removes its row and its contents later. */
qd_status qd_mark_session_deleted(qd_txn *txn, qd_error *err);

#endif
