/* The handler of the routes that store weights, either one tensor or a whole checkpoint. weights.c lists the routes. */
#ifndef QD_API_ROUTES_WEIGHT_UPLOAD_H
#define QD_API_ROUTES_WEIGHT_UPLOAD_H

#include "api/params/scheme_args.h"
#include "api/route.h"

/* By default, embeddings and the output layer stay unquantized, because model loaders expect them as floats. */
#define QD_DEFAULT_EXCLUDE "*embed*,*lm_head*,*wte.weight,*wpe.weight,*shared.weight"

enum { QD_SCALE_DTYPE_ORIGINAL = QD_BF16 + 1 };

typedef struct qd_upload_args {
    qd_text_arg session;
    qd_text_arg name; /* Only the route for one weight has a name. */
    qd_tensor_arg input;
    qd_tensors_arg tensors;
    qd_scheme_args scheme;
    qd_int_arg method;
    qd_int_arg scale_dtype; /* A qd_element, or QD_SCALE_DTYPE_ORIGINAL. */
    qd_bool_arg linear;
    qd_texts_arg include;
    qd_texts_arg exclude;
} qd_upload_args;

extern const qd_route_sink qd_upload_sink;

qd_status qd_handle_upload(qd_call *call, const void *arguments, qd_error *err);

#endif
