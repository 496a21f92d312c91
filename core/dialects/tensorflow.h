/* The nine functions of `tf.quantization`, as TensorFlow 2.19 computes them on x86-64 without fused multiply-add.
 *
 * Tensors are borrowed, and results live in the context's arena. A range's bounds are float32, and other tensors may
 * have any element type. Errors use TensorFlow's names for the arguments. */
#ifndef QD_CORE_DIALECTS_TENSORFLOW_H
#define QD_CORE_DIALECTS_TENSORFLOW_H

#include "core/tensor.h"

typedef enum qd_tf_type { QD_TF_QUINT8, QD_TF_QINT8, QD_TF_QUINT16, QD_TF_QINT16, QD_TF_QINT32 } qd_tf_type;
typedef enum qd_tf_mode { QD_TF_MIN_COMBINED, QD_TF_MIN_FIRST, QD_TF_SCALED } qd_tf_mode;
typedef enum qd_tf_round_mode { QD_TF_HALF_AWAY_FROM_ZERO, QD_TF_HALF_TO_EVEN } qd_tf_round_mode;

/* Finds the TensorFlow type that is stored as `element`, such as quint8 for QD_U8. Returns false if there is none. */
bool qd_tf_type_of(qd_element element, qd_tf_type *out);

typedef struct qd_tf_scheme {
    qd_tf_type type;
    qd_tf_mode mode;
    bool narrow_range;
    bool has_axis;
    int64_t axis;
    qd_tf_round_mode round_mode; /* Only quantize reads this and `ensure_minimum_range`. */
    float ensure_minimum_range;
    bool to_bfloat16; /* Makes dequantize round its output to bfloat16's precision. It is still stored as float32. */
} qd_tf_scheme;

/* A tensor of numbers or codes, together with its range, as TensorFlow passes them. */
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

/* Selects fake_quant_with_min_max_args, _vars or _vars_per_channel. In TensorFlow the three round slightly differently,
 * and refuse different arguments. */
typedef enum qd_tf_fake_kind { QD_TF_ARGS, QD_TF_VARS, QD_TF_VARS_PER_CHANNEL } qd_tf_fake_kind;

typedef struct qd_tf_fake_scheme {
    qd_tf_fake_kind kind;
    int num_bits; /* Must be from 2 to 16. */
    bool narrow_range;
} qd_tf_fake_scheme;

qd_status qd_tf_fake_quant(const qd_context *context, const qd_tf_ranged *inputs, const qd_tf_fake_scheme *scheme,
                           qd_tensor *output, qd_error *err);

/* Each member of `out` receives the gradient with respect to the same member of `inputs`. Under QD_TF_ARGS the range is
 * a constant, so only `out->values` is set. */
qd_status qd_tf_fake_quant_gradient(const qd_context *context, const qd_tensor *gradients, const qd_tf_ranged *inputs,
                                    const qd_tf_fake_scheme *scheme, qd_tf_ranged *out, qd_error *err);

#endif
