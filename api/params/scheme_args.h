/* The scheme parameters, which many routes share. */
#ifndef QD_API_PARAMS_SCHEME_ARGS_H
#define QD_API_PARAMS_SCHEME_ARGS_H

#include "api/formats/value.h"
#include "api/params/fields.h"
#include "core/schemes/quant_format.h"

typedef struct qd_scheme_args {
    qd_text_arg dtype;
    qd_int_arg num_bits;
    qd_bool_arg is_unsigned;
    qd_bool_arg symmetric;
    qd_bool_arg narrow_range;
    qd_ints_arg axis;
    qd_ints_arg block_size;
    qd_int_arg convention;
} qd_scheme_args;

/* A calibrator has a scheme alone. What quantizes a tensor has a whole format. */
typedef struct qd_format_args {
    qd_scheme_args scheme;
    qd_int_arg scaling_mode;
} qd_format_args;

/* A route includes one of these in its own list, as a group. */
extern const qd_field qd_scheme_fields[];
extern const qd_field qd_format_fields[];

/* Gives the scheme that `args` ask for, and checks it. What they leave out comes from `base`, or from the default int8
 * scheme if `base` is NULL. The exceptions are `unsigned`, `symmetric` and `narrow_range`, which take the defaults of
 * the resulting dtype and convention, unless `base` differs from its own default there and has the same kind of
 * dtype. */
qd_status qd_scheme_from_args(const qd_scheme_args *args, const qd_scheme *base, qd_scheme *out, qd_error *err);

/* Gives the format that `args` ask for, with float32 scales and no global scale, and checks it. */
qd_status qd_format_from_args(const qd_format_args *args, qd_quant_format *out, qd_error *err);

/* Gives the format a global scale from a request, and checks the two together. */
qd_status qd_set_global_scale(qd_quant_format *format, float global_scale, qd_error *err);

/* Each adds members to `object`. Those of the first two, sent back as parameters, give the same scheme or format, but
 * for a global scale. */
void qd_put_scheme(qd_value *object, const qd_scheme *scheme);
void qd_put_format(qd_value *object, const qd_quant_format *format);
qd_value *qd_put_report(qd_value *object, const qd_report *report); /* Adds the member `report`, and returns it. */
/* Adds /quantize's reply, less any report. `global_scale` is read only if the dtype has one. */
void qd_put_quantized(qd_value *object, const qd_quantized *quantized, const qd_blocks *blocks,
                      const qd_tensor *global_scale);

#endif
