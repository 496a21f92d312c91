/* Any element to float32, which all the arithmetic is in. */
#ifndef QD_CORE_CONVERT_H
#define QD_CORE_CONVERT_H

#include "core/tensor.h"

/* Converts `n` elements, each rounded once to nearest even. A float64 beyond float32's range becomes an infinity. */
void qd_widen(const qd_kernels *kernels, qd_element element, size_t n, const void *source, float *out);

/* `tensor` as float32: itself if it is already, else a copy in the arena. */
qd_status qd_tensor_to_floats(const qd_context *context, const qd_tensor *tensor, qd_tensor *out, qd_error *err);

/* QD_NOT_FINITE, naming `field` and the index, if `tensor` holds a NaN or an infinity as float32. */
qd_status qd_tensor_check_finite(const qd_context *context, const qd_tensor *tensor, const char *field, qd_error *err);

#endif
