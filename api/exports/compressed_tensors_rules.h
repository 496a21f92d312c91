/* Checks that a session's weights would load rightly as a compressed-tensors checkpoint. */
#ifndef QD_API_EXPORTS_COMPRESSED_TENSORS_RULES_H
#define QD_API_EXPORTS_COMPRESSED_TENSORS_RULES_H

#include "api/weights/weight_record.h"

/* A session's weights, in the order of their names' bytes. */
typedef struct qd_checkpoint {
    const char *session;
    const qd_weight *weights;
    size_t count;
} qd_checkpoint;

/* For a matrix named "MODULE.weight", the length of "MODULE". For any other tensor, 0. */
size_t qd_module_length(const qd_weight *weight);

/* The weight whose name is the first `length` bytes of `prefix` and then `suffix`, or NULL. */
const qd_weight *qd_checkpoint_find(const qd_checkpoint *checkpoint, const char *prefix, size_t length,
                                    const char *suffix);

/* Gives the scheme that all the quantized weights have. If the checkpoint would not load, or would load wrongly, it
 * fails with QD_CONFLICT, naming the tensors and how to send them instead. */
qd_status qd_checkpoint_check(const qd_checkpoint *checkpoint, bool per_token, qd_scheme *out, qd_error *err);

#endif
