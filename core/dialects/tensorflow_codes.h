/* TensorFlow's types of code, and its MIN_FIRST mode, which quantized_concat uses too. */
#ifndef QD_CORE_DIALECTS_TENSORFLOW_CODES_H
#define QD_CORE_DIALECTS_TENSORFLOW_CODES_H

#include "core/dialects/support.h"
#include "core/dialects/tensorflow.h"

typedef struct qd_tf_interval {
    float low, high;
} qd_tf_interval;

qd_element qd_tf_element(qd_tf_type type);

/* Each gives a plan for one group, whose values it keeps in `terms`. The range is used as it is. */
qd_plan qd_tf_to_min_first(qd_tf_type type, qd_tf_interval range, const qd_terms *terms);
qd_plan qd_tf_from_min_first(qd_tf_type type, qd_tf_interval range, const qd_terms *terms);

/* Runs qd_plan_dequantize, and blames `range_field` for a number that is not finite. */
qd_status qd_tf_decode(const qd_plan_job *job, const void *codes, const char *range_field, float *output,
                       qd_error *err);

#endif
