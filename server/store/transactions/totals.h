/* Running counts of sessions and bytes, so that checking a quota costs the same however much is stored. */
#ifndef QD_SERVER_STORE_TRANSACTIONS_TOTALS_H
#define QD_SERVER_STORE_TRANSACTIONS_TOTALS_H

#include "server/store/transactions/sql.h"

/* Adds the transaction's `added_sessions` and `added_bytes` to the counts. Gives QD_FULL if that exceeds a quota. */
qd_status qd_update_totals(qd_txn *txn, qd_error *err);

/* Reads the counts into the transaction's context, for the metrics. This is a qd_store_work that ignores `state`. */
qd_status qd_measure_totals(qd_txn *txn, void *state, qd_error *err);

#endif
