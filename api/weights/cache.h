/* Weights made ready for the product kernels, kept up to a size and checked by version. */
#ifndef QD_API_WEIGHTS_CACHE_H
#define QD_API_WEIGHTS_CACHE_H

#include "api/api.h"

/* Returns an empty cache that all threads may share, or NULL. */
qd_weight_cache *qd_weight_cache_new(size_t capacity_bytes, qd_error *err);

void qd_weight_cache_free(qd_weight_cache *cache); /* Accepts NULL. */

#endif
