/* The routes that store weights: one tensor, or a whole checkpoint. */
#ifndef QD_API_ROUTES_WEIGHT_UPLOAD_H
#define QD_API_ROUTES_WEIGHT_UPLOAD_H

#include "api/params/scheme_args.h"
#include "api/route.h"

/* Embeddings and the output layer, which a loader does not expect as codes. */
#define QD_DEFAULT_EXCLUDE "*embed*,*lm_head*,*wte.weight,*wpe.weight,*shared.weight"

typedef struct qd_intake_args {
    qd_text_arg session;
    qd_text_arg name; /* Not given on the checkpoint's route. */
    qd_tensor_arg input;
    qd_tensors_arg tensors;
    qd_scheme_args scheme;
    qd_int_arg method;
    qd_texts_arg include;
    qd_texts_arg exclude;
} qd_intake_args;

extern const qd_route_sink qd_intake_sink;

qd_status qd_handle_intake(qd_call *call, const void *arguments, qd_error *err);

#endif
