/* Checks the tensors that a caller gives as a range, and turns them into a scaling. */
#ifndef QD_CORE_SCHEMES_RANGE_H
#define QD_CORE_SCHEMES_RANGE_H

#include "core/schemes/scale.h"

/* The first of the range's tensors that is there, or NULL if it is empty or NULL. `field` gets its name. */
const qd_tensor *qd_range_first(const qd_range *range, const char **field);

/* For a range that is not empty, whose tensors must have `shape`. */
qd_status qd_range_resolve(const qd_context *context, const qd_scheme *scheme, const qd_range *range,
                           const qd_shape *shape, qd_scaling *out, qd_error *err);

/* For any range, or NULL: an empty one is taken from `input`. Refuses negative input if the scheme does. */
qd_status qd_range_resolve_for(const qd_context *context, const qd_scheme *scheme, const qd_range *range,
                               const qd_layout *layout, const qd_tensor *input, qd_scaling *out, qd_error *err);

/* The range's `scale`, which must be there, and its `zero_point` or NULL, checked and as floats. */
qd_status qd_range_read_scale(const qd_context *context, const qd_scheme *scheme, const qd_range *range,
                              const qd_shape *shape, const float **scale, const float **zero_point, qd_error *err);

#endif
