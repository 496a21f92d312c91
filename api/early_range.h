/* Finds a tensor's minimum and maximum while it arrives, when each piece is still in the CPU's cache. This saves
 * /quantize a second pass over a large tensor. It never changes a reply: in any unusual case, or on a NaN, it gives no
 * range, and the quantizer finds the range or the error itself. */
#ifndef QD_API_EARLY_RANGE_H
#define QD_API_EARLY_RANGE_H

#include "api/route.h"
#include "quantd/quantize.h"

/* The `begin` and `elements` of a preview. They use `call->state`, which is NULL when there will be no range. */
qd_status qd_early_range_begin(qd_call *call, const qd_scheme *scheme, qd_error *err);
qd_status qd_early_range_add(qd_call *call, size_t tensor, const void *elements, size_t count, qd_error *err);

/* Sets the `min` and `max` of an empty `range`, if they were found for the groups of `scheme`. The groups can differ
 * because a file's metadata may add to the scheme in the URL. */
void qd_early_range_fill(const qd_call *call, const qd_scheme *scheme, qd_range *range);

#endif
