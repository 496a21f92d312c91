/* Reads and writes the state file, which holds calibrators as safetensors. docs/state-file.md defines it. */
#ifndef QD_API_CALIBRATION_STATE_FILE_H
#define QD_API_CALIBRATION_STATE_FILE_H

#include "api/calibration/contribution.h"

#define QD_STATE_MARK "quantd_state"
#define QD_STATE_VERSION "1"

/* The file's tensors. Each is a vector: the manifest is JSON text, and the others join the data of all calibrators end
 * to end. */
typedef enum qd_state_part {
    QD_STATE_MIN,
    QD_STATE_MAX,
    QD_STATE_OBSERVED_AMAX,
    QD_STATE_AMAXS,
    QD_STATE_HISTOGRAM,
    QD_STATE_MANIFEST,
    QD_STATE_PARTS,
} qd_state_part;

static const char *const qd_state_part_names[] = {"min", "max", "observed_amax", "amaxs", "histogram", "manifest"};

static inline qd_element qd_state_part_element(qd_state_part part)
{
    return part >= QD_STATE_HISTOGRAM ? QD_U8 : QD_F32;
}

/* Adds the file's tensors and metadata to `file`. `list` must have been read with QD_READ_AMAXS. */
qd_status qd_put_state_file(const qd_context *context, qd_value *file, const qd_calibrator_list *list, qd_error *err);

/* Gives one contribution for each entry. Fails with QD_INVALID for a summary that no real batches could have
 * produced. */
qd_status qd_read_state_file(const qd_context *context, const qd_body *body, qd_contribution **out, size_t *count,
                             qd_error *err);

#endif
