/* Finds a tensor's minimum and maximum while it arrives, when each piece is still in the CPU's cache. This saves
 * /quantize a second pass over a large tensor. It never changes a reply: in any unusual case, or on a NaN, it gives no
 * range, and the quantizer finds the range or the error itself. */
#ifndef QD_API_EARLY_RANGE_H
#define QD_API_EARLY_RANGE_H

#include "quantd/quantize.h"

#include "core/arena.h"

typedef struct qd_early_range qd_early_range;

/* Prepares for the elements of `described`, which has no data yet. Sets `*out` to NULL if an early range would not
 * help. */
qd_status qd_early_range_new(const qd_context *context, const qd_scheme *scheme, const qd_tensor *described,
                             qd_early_range **out, qd_error *err);

/* Takes the next `count` elements. Does nothing if `early` is NULL. */
qd_status qd_early_range_add(qd_early_range *early, const void *elements, size_t count, qd_error *err);

/* Sets the `min` and `max` of an empty `range`, if `early` is not NULL, has seen every element, and groups them as
 * `scheme` does. The groups can differ because a file's metadata may add to the scheme in the URL. */
void qd_early_range_fill(const qd_early_range *early, const qd_scheme *scheme, qd_range *range);

#endif
