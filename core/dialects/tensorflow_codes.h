/* The parts of TensorFlow's quantize and dequantize that quantized_concat also needs. */
#ifndef QD_CORE_DIALECTS_TENSORFLOW_CODES_H
#define QD_CORE_DIALECTS_TENSORFLOW_CODES_H

#include "core/dialects/support.h"
#include "core/dialects/tensorflow.h"

typedef struct qd_tf_interval {
    float low, high;
} qd_tf_interval;

qd_element qd_tf_element(qd_tf_type type);

/* These make the plans that quantize to and dequantize from the mode MIN_FIRST, for one group. The plan points into
 * `terms`. Neither function widens the range. */
qd_plan qd_tf_to_min_first(qd_tf_type type, qd_tf_interval range, const qd_terms *terms);
qd_plan qd_tf_from_min_first(qd_tf_type type, qd_tf_interval range, const qd_terms *terms);

/* Runs qd_plan_dequantize. If a result is not finite, the error names `range_field`, the argument with the range. */
qd_status qd_tf_decode(const qd_plan_job *job, const void *codes, const char *range_field, float *output,
                       qd_error *err);

#endif
