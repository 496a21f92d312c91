/* Quantizes the weights of an upload that names a calibrator of moments. They are held in memory until the body has
 * ended, so that the client never waits in the middle of sending. The moments are then factored once for them all. */
#ifndef QD_API_WEIGHTS_SOLVING_H
#define QD_API_WEIGHTS_SOLVING_H

#include "api/weights/upload.h"

typedef struct qd_solving_request {
    const char *session;
    const char *calibrator;
    double damping;
    qd_weight *weights; /* Those that are kept are left to the caller. */
    size_t count;
} qd_solving_request;

typedef struct qd_solving qd_solving; /* Lives in the call's arena. */

/* Reads the calibrator, checks that it suits the weights, and takes the memory that they need. QD_NOT_FOUND or
 * QD_CONFLICT if it does not suit them. Moments of nothing but zeros have nothing to teach, so `gptq` becomes `mse`. */
qd_status qd_solving_new(qd_call *call, const qd_solving_request *request, qd_solving **out, qd_error *err);

/* Takes the next `count` elements of the weight at `index`. */
void qd_solving_add(qd_solving *solving, size_t index, const void *elements, size_t count);

/* Quantizes the weights into `upload`, and fills their reports. It may take minutes, and is listed as a long call. */
qd_status qd_solving_run(qd_solving *solving, qd_upload *upload, qd_error *err);

#endif
