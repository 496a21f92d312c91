/* Quantizes and stores tensors as their elements arrive, in bounded memory, and then makes them all visible at once. */
#ifndef QD_API_WEIGHTS_UPLOAD_H
#define QD_API_WEIGHTS_UPLOAD_H

#include "api/api.h"
#include "api/weights/weight_record.h"

/* An upload lives in the context's arena. After any failure it must not be used again. */
typedef struct qd_upload qd_upload;

/* With a `host`, the upload takes a work slot for each slab set that it quantizes, so that it has no slot while it
 * waits for the client. Pass NULL if the call already has a slot, or needs none. */
qd_status qd_upload_new(const qd_context *context, qd_store *store, const qd_host *host, qd_upload **out,
                        qd_error *err);

/* Takes the next `count` elements of `weight`; all of one weight's elements must come before the next weight's. This
 * updates `weight->report`. `weight->blob` may be set as late as qd_upload_publish, so `weight` must stay valid. */
qd_status qd_upload_add(qd_upload *upload, qd_weight *weight, const void *elements, size_t count, qd_error *err);

/* Stores the last chunks and the weights' records. `txn` must have locked the session. */
qd_status qd_upload_publish(qd_upload *upload, qd_txn *txn, const char *session, const qd_weight *weights, size_t count,
                            qd_error *err);

#endif
