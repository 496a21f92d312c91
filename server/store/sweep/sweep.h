/* The sweeper's transactions, which delete what has expired or been abandoned. Each is short, so that other writers
 * hardly wait, and so that it fits in the space that is reserved for a full disk. */
#ifndef QD_SERVER_STORE_SWEEP_SWEEP_H
#define QD_SERVER_STORE_SWEEP_SWEEP_H

#include "api/store.h"

enum { QD_SWEEP_ROWS = 64 };

typedef struct qd_sweep {
    int64_t step_rows;    /* The most rows that one step deletes. Start with QD_SWEEP_ROWS; a full disk lowers it. */
    uint64_t swept_bytes; /* Each step adds the size of the chunks that it deleted. */
} qd_sweep;

/* Deletes some rows in one transaction, and sets `*has_more` if another step may find more. */
qd_status qd_sweep_step(qd_store *store, qd_sweep *sweep, bool *has_more, qd_error *err);

/* Postpones, in the database, the expiry of the sessions whose reads are noted in qd_uses. */
qd_status qd_save_uses(qd_store *store, qd_error *err);

#endif
