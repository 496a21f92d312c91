/* Which stores the compressed-tensors format can hold. */
#ifndef QD_API_EXPORTS_COMPRESSED_TENSORS_RULES_H
#define QD_API_EXPORTS_COMPRESSED_TENSORS_RULES_H

#include "api/weights/weight_record.h"

/* A session's weights, in the order of their names' bytes. */
typedef struct qd_checkpoint {
    const char *session;
    const qd_weight *weights;
    size_t count;
} qd_checkpoint;

/* The length of `P` if the weight is a rank-2 `P.weight`, else 0. */
size_t qd_module_length(const qd_weight *weight);

/* The weight whose name is the first `length` bytes of `prefix` and then `suffix`, or NULL. */
const qd_weight *qd_checkpoint_find(const qd_checkpoint *checkpoint, const char *prefix, size_t length,
                                    const char *suffix);

/* Gives the scheme that all the quantized weights have. QD_CONFLICT, with the tensors and the cure, if the result would
 * not load or would load wrongly. */
qd_status qd_checkpoint_check(const qd_checkpoint *checkpoint, bool per_token, qd_scheme *out, qd_error *err);

#endif
