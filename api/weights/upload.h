/* Quantizes and stores tensors as their elements arrive, in bounded memory, and then makes them all visible at once. */
#ifndef QD_API_WEIGHTS_UPLOAD_H
#define QD_API_WEIGHTS_UPLOAD_H

#include "api/weights/partners.h"
#include "core/solver/monitor.h"

/* An upload lives in the call's arena. After any failure it must not be used again. */
typedef struct qd_upload qd_upload;

/* With `takes_work_slots`, the upload holds a work slot for each slab set that it quantizes, and none while it waits
 * for the client. */
qd_status qd_upload_new(qd_call *call, bool takes_work_slots, qd_upload **out, qd_error *err);

/* Takes the next `count` elements of `weight`; all of one weight's elements must come before the next weight's. This
 * updates `weight->report`. `weight->blob` may be set as late as qd_upload_publish, so `weight` must stay valid. A
 * weight that lacks its global scale comes with its `partners`, and is held until the last of them has arrived. For any
 * other, that is NULL. */
qd_status qd_upload_add(qd_upload *upload, qd_weight *weight, qd_partners *partners, const void *elements, size_t count,
                        qd_error *err);

/* Allocates in advance the buffer for storing `size` bytes of codes and scales, so that a long solve cannot fail at its
 * end for lack of that memory. */
qd_status qd_upload_reserve(qd_upload *upload, size_t size, qd_error *err);

/* About how many operations it takes to round one element, as qd_upload_add_whole tells its monitor. */
enum { QD_ROUNDING_OPERATIONS = 200 };

/* Takes all of a weight's elements. Unless `restored` is NULL, the dequantized weight is written there. */
qd_status qd_upload_add_whole(qd_upload *upload, qd_weight *weight, const void *elements, float *restored,
                              const qd_monitor *monitor, qd_error *err);

/* Takes the codes that the solver chose for `weight`, in place of its elements. */
qd_status qd_upload_add_solved(qd_upload *upload, qd_weight *weight, const qd_quantized *solved, qd_error *err);

/* Stores the last chunks and the weights' records. `txn` must have locked the session. */
qd_status qd_upload_publish(qd_upload *upload, qd_txn *txn, const char *session, const qd_weight *weights, size_t count,
                            qd_error *err);

#endif
