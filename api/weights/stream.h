/* Streams a reply made of a header followed by tensors, reading each tensor from the store as it is sent. */
#ifndef QD_API_WEIGHTS_STREAM_H
#define QD_API_WEIGHTS_STREAM_H

#include "api/route.h"
#include "api/weights/reader.h"

typedef struct qd_stream_part qd_stream_part;

struct qd_stream_part {
    const qd_weight_source *source;
    qd_weight_view view;
    size_t size; /* How many bytes this part has in the reply. */
    /* Reads more of the view from `cursor`, and appends the part's next bytes to `out`. Earlier calls have made `done`
     * bytes. If this is NULL, the view is sent unchanged. */
    qd_status (*convert)(const qd_stream_part *part, qd_cursor *cursor, size_t done, qd_buffer *out, qd_error *err);
    /* `convert` can begin after any whole number of strides, such as rows. Each makes `made` bytes of the part from
     * `read` bytes of the view. */
    struct {
        size_t made, read;
    } stride;
    const void *bytes; /* If this is not NULL, the part is these bytes, and has no source. */
};

/* `header`, `parts` and their sources are borrowed, and must stay valid until the call's arena is freed. */
qd_status qd_stream_weights(qd_call *call, const char *content_type, qd_bytes header, const qd_stream_part *parts,
                            size_t count, qd_error *err);

#endif
