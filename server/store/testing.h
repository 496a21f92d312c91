/* For test programs. The daemon calls none of these, so no flag and no request can reach them. */
#ifndef QD_SERVER_STORE_TESTING_H
#define QD_SERVER_STORE_TESTING_H

#include "api/store.h"

/* Makes step `n` from now, counting from 1, fail with `status`, and all later ones too if `persists`. A step is a
 * statement or the commit of a qd_store_write or qd_store_remove. With `n` 0, no step fails. */
void qd_store_fail_step(qd_store *store, int64_t n, qd_status status, bool persists);

/* Whether that step has been reached. Try n = 1, 2, ... until it has not. */
bool qd_store_step_failed(const qd_store *store);

/* Moves this process's view of the store's clock forward. */
void qd_store_skip_time(qd_store *store, int64_t ms);

/* Returns after a whole sweep that began after the call, or with false after a minute. */
bool qd_store_sweep_now(qd_store *store);

#endif
