/* The one way in which data reaches stored calibrators: /calibrate, /merge and observe=true all end here.
 *
 * Reducing and quantizing come before the transaction, and rest on an assumption about what is stored. The transaction
 * checks the assumption, merges and writes. If the assumption was wrong, the work is redone. Usually the transaction is
 * given up for that, and a new one follows. The work is redone inside the transaction if it is quick, or if another
 * replica keeps writing first.
 *
 * Moments are too large to merge in a transaction. Their sum is written as a new blob beforehand, and the transaction
 * only points the record to it, provided that the record still has the blob that the sum began from. */
#ifndef QD_API_CALIBRATION_UPDATE_H
#define QD_API_CALIBRATION_UPDATE_H

#include "api/calibration/contribution.h"

typedef struct qd_update {
    const char *session;
    int64_t ttl_seconds; /* Applies only if this update makes the session. */
    qd_contribution *items;
    size_t count;

    /* Optional: the batch of a lone item, if the batch is in memory. The caller then sets only the item's `name` and
     * `asked`, and the update reduces the batch by whichever settings the calibrator has. */
    const qd_tensor *batch;
    const char *field; /* The name of `batch` in errors. */

    /* Optional, with `batch`: makes and encodes the reply from the calibrator as the update will leave it. It is
     * called again if another call writes the calibrator first. Without it, the reply is that of /calibrate. */
    qd_status (*answer)(qd_call *call, const qd_stored_calibrator *merged, void *state, qd_error *err);
    void *state;
} qd_update;

/* Commits all of the items or none, making the session and the calibrators if need be. */
qd_status qd_update_calibrators(qd_call *call, const qd_update *update, qd_error *err);

#endif
