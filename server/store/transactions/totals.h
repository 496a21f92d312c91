/* The table `totals` has running counts of sessions and bytes, so that checking a quota costs the same however much is
 * stored. */
#ifndef QD_SERVER_STORE_TRANSACTIONS_TOTALS_H
#define QD_SERVER_STORE_TRANSACTIONS_TOTALS_H

#include "server/store/transactions/sql.h"

/* Call this when a job has succeeded. It moves `txn->added` into `txn->unsaved`, or gives QD_FULL if a count has grown
 * and is above its quota. QD_ACCESS_REMOVE may exceed the quota of bytes. */
qd_status qd_accept_totals(qd_txn *txn, qd_error *err);

/* Writes `txn->unsaved`. On PostgreSQL that locks a row which other sessions need, so call it just before the commit.
 * Gives QD_FULL if those sessions have used up the quota meanwhile. */
qd_status qd_save_totals(qd_txn *txn, qd_error *err);

/* Reads the counts into the stats. This is a qd_store_work that ignores `state`. */
qd_status qd_measure_totals(qd_txn *txn, void *state, qd_error *err);

#endif
