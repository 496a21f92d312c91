/* The nine functions of `tf.quantization`, as TensorFlow 2.19 computes them on x86-64 without fused multiply-add.
 *
 * Tensors are borrowed, and results live in the context's arena. Bounds are float32; other tensors may have any
 * element. Errors name TensorFlow's own arguments. */
#ifndef QD_CORE_DIALECTS_TENSORFLOW_H
#define QD_CORE_DIALECTS_TENSORFLOW_H

#include "core/tensor.h"

typedef enum qd_tf_type { QD_TF_QUINT8, QD_TF_QINT8, QD_TF_QUINT16, QD_TF_QINT16, QD_TF_QINT32 } qd_tf_type;
typedef enum qd_tf_mode { QD_TF_MIN_COMBINED, QD_TF_MIN_FIRST, QD_TF_SCALED } qd_tf_mode;
typedef enum qd_tf_round_mode { QD_TF_HALF_AWAY_FROM_ZERO, QD_TF_HALF_TO_EVEN } qd_tf_round_mode;

/* The type whose codes `element` holds exactly, if there is one. */
bool qd_tf_type_of(qd_element element, qd_tf_type *out);

typedef struct qd_tf_scheme {
    qd_tf_type type;
    qd_tf_mode mode;
    bool narrow_range;
    bool has_axis;
    int64_t axis;
    qd_tf_round_mode round_mode; /* Only quantize reads this and the next. */
    float ensure_minimum_range;
    bool to_bfloat16; /* Only dequantize reads this. Its output stays float32, rounded to bfloat16's precision. */
} qd_tf_scheme;

/* Numbers or codes, with the range that goes with them. */
typedef struct qd_tf_ranged {
    qd_tensor values;
    qd_tensor min;
    qd_tensor max;
} qd_tf_ranged;

qd_status qd_tf_quantize(const qd_context *context, const qd_tf_ranged *input, const qd_tf_scheme *scheme,
                         qd_tf_ranged *out, qd_error *err);

qd_status qd_tf_dequantize(const qd_context *context, const qd_tf_ranged *input, const qd_tf_scheme *scheme,
                           qd_tensor *output, qd_error *err);

qd_status qd_tf_quantized_concat(const qd_context *context, const qd_tf_ranged *pieces, size_t count, qd_tf_type type,
                                 int64_t concat_dim, qd_tf_ranged *out, qd_error *err);

/* How the name of a fake_quant_with_min_max function ends. They differ in their last bits, and in what they refuse. */
typedef enum qd_tf_fake_kind { QD_TF_ARGS, QD_TF_VARS, QD_TF_VARS_PER_CHANNEL } qd_tf_fake_kind;

typedef struct qd_tf_fake_scheme {
    qd_tf_fake_kind kind;
    int num_bits;
    bool narrow_range;
} qd_tf_fake_scheme;

qd_status qd_tf_fake_quant(const qd_context *context, const qd_tf_ranged *inputs, const qd_tf_fake_scheme *scheme,
                           qd_tensor *output, qd_error *err);

/* `out` gets the gradients with respect to the members of `inputs`; under QD_TF_ARGS, to `values` alone. */
qd_status qd_tf_fake_quant_gradient(const qd_context *context, const qd_tensor *gradients, const qd_tf_ranged *inputs,
                                    const qd_tf_fake_scheme *scheme, qd_tf_ranged *out, qd_error *err);

#endif
