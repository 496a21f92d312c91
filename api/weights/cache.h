/* Weights made ready for the product kernels, kept up to a size and checked by version. */
#ifndef QD_API_WEIGHTS_CACHE_H
#define QD_API_WEIGHTS_CACHE_H

#include "api/api.h"

/* Returns an empty cache that all threads may share, or NULL. */
qd_weight_cache *qd_weight_cache_new(size_t capacity_bytes, qd_error *err);

void qd_weight_cache_free(qd_weight_cache *cache); /* Accepts NULL. */

/* An entry is for one version of a weight, in one of the forms that its user numbers. */
typedef struct qd_cache_key {
    const qd_record *record;
    int form;
} qd_cache_key;

/* Makes an entry's value in `arena`, which is the cache's. */
typedef qd_status (*qd_cache_build)(qd_arena *arena, void *state, const void **value, qd_error *err);

/* Each sets `*value`, which is then constant and stays valid until `user` is freed. `cache` may be NULL.
 * The first gives NULL if there is no such entry. The second builds one of about `size` bytes in place of those used
 * least recently, and gives NULL if those that are not in use cannot make room. */
qd_status qd_weight_cache_get(qd_weight_cache *cache, qd_cache_key key, qd_arena *user, const void **value,
                              qd_error *err);
qd_status qd_weight_cache_add(qd_weight_cache *cache, qd_cache_key key, size_t size, qd_cache_build build, void *state,
                              qd_arena *user, const void **value, qd_error *err);

#endif
