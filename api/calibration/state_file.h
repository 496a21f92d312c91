/* Reads and writes the state file, which holds calibrators as safetensors. docs/state-file.md defines it. */
#ifndef QD_API_CALIBRATION_STATE_FILE_H
#define QD_API_CALIBRATION_STATE_FILE_H

#include "api/calibration/contribution.h"

#define QD_STATE_MARK "quantd_state"
/* An entry's moments are a tensor named by this prefix and the entry's position in the manifest, as in "moments.0". */
#define QD_STATE_MOMENTS "moments."

/* The file's tensors, other than the moments. Each is a vector. The manifest is JSON text with one entry for each
 * calibrator, and the others join the data of all calibrators end to end. */
typedef enum qd_state_part {
    QD_STATE_MIN,
    QD_STATE_MAX,
    QD_STATE_OBSERVED_AMAX,
    QD_STATE_AMAXS,
    QD_STATE_HISTOGRAM,
    QD_STATE_SUMS,
    QD_STATE_MANIFEST,
    QD_STATE_PARTS,
} qd_state_part;

static const char *const qd_state_part_names[] = {"min",       "max",  "observed_amax", "amaxs",
                                                  "histogram", "sums", "manifest"};

static inline qd_element qd_state_part_element(qd_state_part part)
{
    return part >= QD_STATE_HISTOGRAM ? QD_U8 : QD_F32;
}

/* Answers the call with the calibrators of `list`, which were read with QD_READ_AMAXS. Their blobs need a lease. */
qd_status qd_send_state_file(qd_call *call, const qd_calibrator_list *list, qd_error *err);

/* A file that has arrived. Moments may be far larger than memory, so each went to a blob. */
typedef struct qd_state_upload {
    qd_buffer parts[QD_STATE_PARTS];
    size_t buffered_bytes;      /* Of all the parts. */
    qd_stored_moments *moments; /* By the entry's position. `inputs` is 0 where the file has none. */
    size_t moments_count;
} qd_state_upload;

/* Takes a file as it arrives, and leaves a qd_state_upload in the call's `state`. */
extern const qd_route_sink qd_state_sink;

/* Gives one contribution for each entry. Fails with QD_INVALID for a summary that no real batches could have
 * produced. */
qd_status qd_read_state_file(const qd_call *call, const qd_state_upload *file, qd_contribution **out, size_t *count,
                             qd_error *err);

/* Gives the entries' names, and checks nothing else. It works even if a full store has refused the file's moments. */
qd_status qd_read_state_names(const qd_call *call, const qd_state_upload *file, const char ***out, size_t *count,
                              qd_error *err);

#endif
