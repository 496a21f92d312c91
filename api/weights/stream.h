/* A reply that is a header and then tensors, which are read from the store as they are sent. */
#ifndef QD_API_WEIGHTS_STREAM_H
#define QD_API_WEIGHTS_STREAM_H

#include "api/route.h"
#include "api/weights/reader.h"

typedef struct qd_stream_part qd_stream_part;

struct qd_stream_part {
    const qd_weight_source *source;
    qd_weight_view view;
    size_t size; /* In bytes, as sent. */
    /* Appends the next of those, `done` having been made, from the view. If NULL, the view is sent as it is. */
    qd_status (*convert)(const qd_stream_part *part, qd_cursor *cursor, size_t done, qd_buffer *out, qd_error *err);
};

/* `header`, `parts` and their sources must last as the call's arena does. */
qd_status qd_stream_weights(qd_call *call, const char *content_type, qd_bytes header, const qd_stream_part *parts,
                            size_t count, qd_error *err);

#endif
