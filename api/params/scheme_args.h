/* The scheme parameters, which many routes share. */
#ifndef QD_API_PARAMS_SCHEME_ARGS_H
#define QD_API_PARAMS_SCHEME_ARGS_H

#include "api/formats/value.h"
#include "api/params/fields.h"
#include "quantd/quantize.h"

typedef struct qd_scheme_args {
    qd_text_arg dtype;
    qd_int_arg num_bits;
    qd_bool_arg is_unsigned;
    qd_bool_arg symmetric;
    qd_bool_arg narrow_range;
    qd_ints_arg axis;
    qd_int_arg block_size;
    qd_int_arg convention;
} qd_scheme_args;

extern const qd_field qd_scheme_fields[]; /* A route includes these in its own list, as a group. */

/* Gives the scheme that `args` ask for, and checks it. What they leave out comes from `base`, or from the default int8
 * scheme if `base` is NULL. The exceptions are `unsigned`, `symmetric` and `narrow_range`, which take the defaults of
 * the resulting dtype and convention, unless `base` differs from its own default there and has the same kind of
 * dtype. */
qd_status qd_scheme_from_args(const qd_scheme_args *args, const qd_scheme *base, qd_scheme *out, qd_error *err);

/* Each adds members to `object`. Those of qd_put_scheme, sent back as parameters, give the same scheme. */
void qd_put_scheme(qd_value *object, const qd_scheme *scheme);
qd_value *qd_put_report(qd_value *object, const qd_report *report);     /* Adds the member `report`, and returns it. */
void qd_put_quantized(qd_value *object, const qd_quantized *quantized); /* Adds /quantize's reply, less any report. */

#endif
