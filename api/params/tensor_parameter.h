/* Reads an entry of a request as the value of a field that holds one tensor or several. */
#ifndef QD_API_PARAMS_TENSOR_PARAMETER_H
#define QD_API_PARAMS_TENSOR_PARAMETER_H

#include "api/params/parameter.h"

/* Fills `out->tensor` or `out->tensors`, as the field's type requires. The caller sets `given`. */
qd_status qd_read_tensor_arg(const qd_context *context, const qd_field *field, const qd_entry *entry, qd_arg *out,
                             qd_error *err);

/* Reads a single tensor: the field's whole value, or one item of its list. Errors call the tensor `label`. */
qd_status qd_read_tensor(const qd_context *context, const qd_field *field, const qd_entry *entry, const char *label,
                         qd_tensor *out, qd_error *err);

#endif
