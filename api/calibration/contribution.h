/* A contribution is the summary that one call adds to one calibrator. These functions check that a contribution suits
 * its calibrator, and merge the two. */
#ifndef QD_API_CALIBRATION_CONTRIBUTION_H
#define QD_API_CALIBRATION_CONTRIBUTION_H

#include "api/calibration/calibrator_record.h"
#include "api/moments/blob.h"

/* The `ttl_seconds` of a session whose id the daemon chose. */
enum { QD_UNNAMED_SESSION_TTL = 24 * 60 * 60 };

typedef struct qd_contribution {
    const char *name;
    const qd_settings_args *asked; /* The settings that the request or the file states. */
    /* How the data was reduced: over the axes of this scheme, and with a histogram if this method keeps one. */
    qd_calibrator_settings reduced_with;
    qd_summary summary;
    bool is_batch;             /* True for a batch that the daemon reduced, false for an entry of a state file. */
    const float *amaxs;        /* The history in a state file's entry, or NULL. A batch's comes from `summary`. */
    qd_stored_moments moments; /* The data's own moments. `moments.blob` is 0 if it has none, or has no rows. */
    /* Before its transaction, qd_update_calibrators adds `moments` to the calibrator's stored moments. `base_blob` is
     * the stored blob that it read, or 0 if there was none, and `sum` is the result. */
    int64_t base_blob;
    qd_stored_moments sum;
} qd_contribution;

/* Adds one calibrator's channels to `*call_total`. Fails with QD_TOO_LARGE if the calibrator, or the call as a whole,
 * has too many. */
qd_status qd_count_channels(const qd_shape *channels, size_t *call_total, qd_error *err);

/* Works out how a batch of `shape` is to be reduced, and fills all of `out` but its summary. `stored` is NULL if the
 * calibrator does not exist yet. */
qd_status qd_plan_batch(const char *name, const qd_settings_args *asked, const qd_stored_calibrator *stored,
                        const qd_shape *shape, size_t *call_channels, qd_contribution *out, qd_error *err);

/* Whether a reduced batch has the axes, and the histogram or moments if any, that a calibrator with `settings` needs.
 */
bool qd_batch_fits(const qd_contribution *batch, const qd_calibrator_settings *settings);

/* Merges `added` and the calibrator `stored` into `out`, in memory. `stored` is NULL for a new calibrator, and may
 * point to `out`. */
qd_status qd_apply_contribution(qd_arena *arena, const qd_contribution *added, const qd_stored_calibrator *stored,
                                qd_stored_calibrator *out, qd_error *err);

/* Stores `records`, into each of which one of `added` has been merged. Under track_amax it also appends to their
 * histories. */
qd_status qd_store_contributions(qd_txn *txn, qd_arena *arena, const char *session, const qd_contribution *added,
                                 qd_calibrator_record *records, size_t count, qd_error *err);

#endif
