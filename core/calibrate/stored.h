/* Converts a calibrator to and from the bytes of its record. The header has the settings, in a few dozen bytes. The
 * state has the summary, which is at most some tens of kilobytes for a real histogram. */
#ifndef QD_CORE_CALIBRATE_STORED_H
#define QD_CORE_CALIBRATE_STORED_H

#include "core/calibrate/summary.h"

typedef struct qd_stored_calibrator {
    qd_calibrator_settings settings;
    /* If true, a history is stored beside the calibrator: each batch's largest magnitude in each group, as
     * little-endian float32. */
    bool track_amax;
    bool frozen;
    qd_summary summary; /* This goes in the record's state, and the other members in its header. */
} qd_stored_calibrator;

/* The oldest version of the stored form, and of the state file, that holds a calibrator with these settings. */
unsigned qd_calibrator_version(const qd_calibrator_settings *settings);

qd_status qd_calibrator_encode(qd_arena *arena, const qd_stored_calibrator *calibrator, qd_bytes *header,
                               qd_bytes *state, qd_error *err);

/* If `state` is NULL the summary is left empty; otherwise it borrows from `state`. QD_CONFLICT if a newer release
 * wrote the bytes, and QD_INTERNAL if they are damaged. */
qd_status qd_calibrator_decode(qd_arena *arena, qd_bytes header, const qd_bytes *state, qd_stored_calibrator *out,
                               qd_error *err);

#endif
