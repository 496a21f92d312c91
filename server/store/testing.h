/* Lets a test program make the store fail, and move its clock. The daemon never calls these functions, so no flag or
 * request can reach them. */
#ifndef QD_SERVER_STORE_TESTING_H
#define QD_SERVER_STORE_TESTING_H

#include "api/store.h"

/* Makes the `n`th step from now fail with `status`, and every later step too if `persists`. A step is one statement, or
 * the commit, of a qd_store_write or a qd_store_remove. Steps count from 1; with `n` 0, none fails. */
void qd_store_fail_step(qd_store *store, int64_t n, qd_status status, bool persists);

/* Whether the step chosen above has been reached. A test tries n = 1, 2, ... until this returns false. */
bool qd_store_step_failed(const qd_store *store);

/* Moves the clock forward for this store alone. Other stores on the same database do not see the change. */
void qd_store_skip_time(qd_store *store, int64_t ms);

/* Whether a write would now wait for a pending sweep. */
bool qd_store_awaits_room(const qd_store *store);

/* Waits for a whole sweep that starts after this call. Returns false if that takes over a minute. */
bool qd_store_sweep_now(qd_store *store);

#endif
