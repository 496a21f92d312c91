/* A cache of what has been prepared from stored records: weights for /linear, or factors for the solver. */
#ifndef QD_API_WEIGHTS_CACHE_H
#define QD_API_WEIGHTS_CACHE_H

#include "api/api.h"
#include "core/solver/monitor.h"

/* Which entries a full cache drops. */
typedef enum qd_eviction {
    QD_EVICT_OLDEST, /* The least recently used. */
    /* One that has long been unused, or else one at random. A model uses its layers in a cycle, so the least recently
     * used is the very one that it needs next. */
    QD_EVICT_FOR_CYCLES,
} qd_eviction;

/* Returns an empty cache that all threads may share, or NULL. */
qd_weight_cache *qd_weight_cache_new(size_t capacity_bytes, qd_eviction eviction, qd_error *err);

void qd_weight_cache_free(qd_weight_cache *cache); /* Accepts NULL. */

typedef struct qd_cache_stats {
    uint64_t hits, misses, evictions; /* A look with no `build` does not count as a miss. */
    size_t size;
} qd_cache_stats;

qd_cache_stats qd_weight_cache_stats(qd_weight_cache *cache);

/* An entry is identified by `form` and by the record's version, blob and header. A caller that prepares a record in
 * several ways numbers them in `form`. */
typedef struct qd_cache_key {
    const qd_record *record;
    int form;
    const qd_monitor *monitor; /* If not NULL, it can end the wait for an entry that another call is building. */
} qd_cache_key;

/* Builds an entry's value in `arena`, which the cache frees when it drops the entry. */
typedef qd_status (*qd_cache_build)(qd_arena *arena, void *state, const void **value, qd_error *err);

/* Sets `*value` to the entry's value, which does not change, and stays valid until the arena `user` is freed. A missing
 * entry, of about `size` bytes, is built by `build`. `*value` is NULL if the entry is missing and `build` is NULL, if
 * it would not fit even after dropping every entry that is not in use, or if `key.monitor` says to stop before the
 * entry is ready. */
qd_status qd_weight_cache_get(qd_weight_cache *cache, qd_cache_key key, size_t size, qd_cache_build build, void *state,
                              qd_arena *user, const void **value, qd_error *err);

#endif
