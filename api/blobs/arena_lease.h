/* Ties a lease to an arena, so that a call's blobs are kept until its reply has been sent, however the call ends. */
#ifndef QD_API_BLOBS_ARENA_LEASE_H
#define QD_API_BLOBS_ARENA_LEASE_H

#include "api/store.h"

static inline void qd_end_arena_lease(void *lease)
{
    qd_store_end_lease(lease);
}

/* Begins a lease that ends when `arena` is freed. Do not free the arena inside a transaction. */
static inline qd_status qd_lease_in_arena(qd_arena *arena, qd_store *store, qd_lease **out, qd_error *err)
{
    QD_TRY(qd_store_begin_lease(store, out, err));
    return qd_arena_defer(arena, qd_end_arena_lease, *out, err);
}

#endif
