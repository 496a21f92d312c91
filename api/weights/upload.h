/* Turns tensors into stored weights as their elements arrive, in bounded memory, and publishes them all at once. */
#ifndef QD_API_WEIGHTS_UPLOAD_H
#define QD_API_WEIGHTS_UPLOAD_H

#include "api/api.h"
#include "api/weights/weight_record.h"

typedef struct qd_upload qd_upload; /* Lives in the context's arena. After a failure it must not be used again. */

/* With a `host`, each part that is quantized waits for a turn at heavy work, so that no turn is held while a client is
 * waited for. Give NULL if the call has a turn already. */
qd_status qd_upload_new(const qd_context *context, qd_store *store, const qd_host *host, qd_upload **out,
                        qd_error *err);

/* Takes the next `count` elements of `weight`, and fills in its `blob` and `report`, the former perhaps only when
 * publishing. All of one weight's elements come before any of the next. */
qd_status qd_upload_add(qd_upload *upload, qd_weight *weight, const void *elements, size_t count, qd_error *err);

/* Makes the weights visible. The session must be locked. */
qd_status qd_upload_publish(qd_upload *upload, qd_txn *txn, const char *session, const qd_weight *weights, size_t count,
                            qd_error *err);

#endif
