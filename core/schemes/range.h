/* Checks the tensors that a caller gives as a range, and derives the scales and the plan from them. */
#ifndef QD_CORE_SCHEMES_RANGE_H
#define QD_CORE_SCHEMES_RANGE_H

#include "core/schemes/scale.h"

/* Gives one of the tensors that the range has, and sets `field` to its name. Returns NULL if the range is NULL, or is
 * empty, which means that all its members are NULL. */
const qd_tensor *qd_range_first(const qd_range *range, const char **field);

/* Derives the scaling from a range that has at least one tensor. Its tensors must have `shape`, with one value for each
 * group. */
qd_status qd_range_resolve(const qd_context *context, const qd_quant_format *format, const qd_range *range,
                           const qd_shape *shape, qd_scaling *out, qd_error *err);

/* Finds the layout of `input`, and the scaling as qd_range_resolve does. If the range is NULL or has no tensors, the
 * extremes of `input` are used. Either way, negative input is refused if the scheme is unsigned. */
qd_status qd_range_resolve_for(const qd_context *context, const qd_quant_format *format, const qd_range *range,
                               const qd_tensor *input, qd_layout *layout, qd_scaling *out, qd_error *err);

/* Checks the range's `scale`, which must be given, and its `zero_point`, and gives both as floats. `*zero_point` is
 * NULL if none was given, or if all are 0. */
qd_status qd_range_read_scale(const qd_context *context, const qd_scheme *scheme, const qd_range *range,
                              const qd_shape *shape, const float **scale, const float **zero_point, qd_error *err);

/* For work on given scales: QD_INVALID if the dtype has a global scale, and the format lacks it. */
qd_status qd_check_has_global_scale(const qd_quant_format *format, qd_error *err);

#endif
