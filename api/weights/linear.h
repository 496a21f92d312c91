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

/* A weight in the form that its product needs. */
typedef struct qd_operand {
    qd_weight_source source;
    qd_activation_mode mode;        /* QD_ACTIVATIONS_FLOAT, whatever was asked, unless the integer product takes it. */
    const struct qd_panels *panels; /* For that product, if the cache has room. */
} qd_operand;

/* Asks the store for the current version, and takes that from the cache if it can. It lasts as the call does.
 * `check` may refuse a weight before its data is read. */
typedef struct qd_operand_request {
    const char *session, *name;
    qd_activation_mode mode;
    qd_status (*check)(const qd_weight *weight, const void *state, qd_error *err);
    const void *state;
} qd_operand_request;

qd_status qd_operand_get(qd_call *call, const qd_operand_request *request, qd_operand *out, qd_error *err);

/* `input` is finite float32 [rows, in], the weight is [out, in], and `output` is [rows, out]. None is empty. */
qd_status qd_operand_multiply(const qd_context *context, const qd_operand *operand, const qd_tensor *input,
                              float *output, qd_error *err);

#endif
