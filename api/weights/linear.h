/* Multiplies activations by a stored weight. */
#ifndef QD_API_WEIGHTS_LINEAR_H
#define QD_API_WEIGHTS_LINEAR_H

#include "api/route.h"
#include "api/weights/reader.h"

typedef enum qd_activation_mode {
    QD_ACTIVATIONS_DYNAMIC,
    QD_ACTIVATIONS_PER_TOKEN,
    QD_ACTIVATIONS_FLOAT,
} qd_activation_mode;

/* A weight, prepared for the integer product or for the float product. */
typedef struct qd_operand {
    const qd_context *context;
    qd_weight_source source;
    /* The mode that was asked for, or QD_ACTIVATIONS_FLOAT if the integer product cannot use this weight. */
    qd_activation_mode mode;
    /* The weight packed for the integer product. NULL for the float product, or if the cache had no room. */
    const struct qd_panels *panels;
} qd_operand;

/* May refuse a weight before its data is read. */
typedef qd_status (*qd_operand_check)(const qd_call *call, const qd_weight *weight, qd_error *err);

/* Finds the weight's current version in the store, and takes its data from the cache if possible. The operand is valid
 * until the call ends. */
qd_status qd_operand_get(qd_call *call, const char *session, const char *name, qd_activation_mode mode,
                         qd_operand_check check, qd_operand *out, qd_error *err);

/* `input` is finite float32 of [rows, in], the weight is [out, in], and `output` is [rows, out]. No dimension is 0. */
qd_status qd_operand_multiply(const qd_operand *operand, const qd_tensor *input, float *output, qd_error *err);

#endif
