/* A calibrator as bytes to keep: a few of header, and a state of at most some tens of kilobytes for real data. */
#ifndef QD_CORE_CALIBRATE_STORED_H
#define QD_CORE_CALIBRATE_STORED_H

#include "core/calibrate/summary.h"

typedef struct qd_stored_calibrator {
    qd_calibrator_settings settings;
    bool track_amax; /* It has a history: for each batch, each group's largest magnitude as a little-endian float32. */
    bool frozen;
    qd_summary summary; /* The state. The rest is the header. */
} qd_stored_calibrator;

qd_status qd_calibrator_encode(qd_arena *arena, const qd_stored_calibrator *calibrator, qd_bytes *header,
                               qd_bytes *state, qd_error *err);

/* With no `state`, the summary is left empty; otherwise it borrows from `state`. QD_INTERNAL for bytes that are damaged
 * or of a later format. */
qd_status qd_calibrator_decode(qd_arena *arena, qd_bytes header, const qd_bytes *state, qd_stored_calibrator *out,
                               qd_error *err);

#endif
