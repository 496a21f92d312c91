/* The weight store as a checkpoint that transformers loads. */
#ifndef QD_API_EXPORTS_COMPRESSED_TENSORS_H
#define QD_API_EXPORTS_COMPRESSED_TENSORS_H

#include "api/route.h"

/* The parameters of `to=compressed-tensors`. */
typedef struct qd_checkpoint_export_args {
    qd_int_arg file;
    qd_int_arg activations;
} qd_checkpoint_export_args;

extern const qd_field qd_checkpoint_export_fields[];

/* With `merges`, the call's body is the model's config.json, and the reply is that file with the config added. */
qd_status qd_export_compressed_tensors(qd_call *call, const char *session, const qd_checkpoint_export_args *args,
                                       bool merges, qd_error *err);

#endif
