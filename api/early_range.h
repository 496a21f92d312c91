/* A tensor's extremes, found while it arrives and each piece is still in cache. That saves a pass over a large one.
 * Only time depends on it: whatever is unusual, or wrong, is left to the usual way. */
#ifndef QD_API_EARLY_RANGE_H
#define QD_API_EARLY_RANGE_H

#include "quantd/quantize.h"

#include "core/arena.h"

typedef struct qd_early_range qd_early_range;

/* For the elements of `described`, which has no data yet. `*out` is NULL where there is nothing to gain. */
qd_status qd_early_range_new(const qd_context *context, const qd_scheme *scheme, const qd_tensor *described,
                             qd_early_range **out, qd_error *err);

/* Takes the next `count` elements. This and the next accept NULL. */
qd_status qd_early_range_add(qd_early_range *early, const void *elements, size_t count, qd_error *err);

/* Sets the `min` and `max` of an empty `range`, if they are known and are those that `scheme` would derive. */
void qd_early_range_fill(const qd_early_range *early, const qd_scheme *scheme, qd_range *range);

#endif
