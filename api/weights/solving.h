/* Quantizes the weights of an upload that names a calibrator of moments. The weights are held in memory until the body
 * has ended, so that the client never waits for the solver in the middle of sending. The moments are then factored once
 * for all the weights. */
#ifndef QD_API_WEIGHTS_SOLVING_H
#define QD_API_WEIGHTS_SOLVING_H

#include "api/weights/upload.h"

typedef struct qd_solving_request {
    const char *session;
    const char *calibrator;
    double damping;
    qd_weight *weights; /* Kept (unquantized) weights are skipped, and the caller must store them. */
    size_t count;
    qd_partners **partners; /* What qd_find_partners gave for the weights. */
} qd_solving_request;

typedef struct qd_solving qd_solving; /* Lives in the call's arena. */

/* Reads the calibrator, checks that it suits the weights, and allocates the memory that they need. QD_NOT_FOUND if the
 * calibrator or its session is missing, and QD_CONFLICT if it does not suit them. If the calibrator has seen no input
 * other than 0, the solver has nothing to work from, so the method `gptq` becomes `mse`. */
qd_status qd_solving_new(qd_call *call, const qd_solving_request *request, qd_solving **out, qd_error *err);

/* Takes the next `count` elements of the weight at `index`. */
void qd_solving_add(qd_solving *solving, size_t index, const void *elements, size_t count);

/* Quantizes the weights into `upload`, and fills their reports. It may take minutes, and is listed as a long call. */
qd_status qd_solving_run(qd_solving *solving, qd_upload *upload, qd_error *err);

#endif
