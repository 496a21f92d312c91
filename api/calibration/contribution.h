/* Adding to stored calibrators: what /calibrate, /merge and observe=true share. */
#ifndef QD_API_CALIBRATION_CONTRIBUTION_H
#define QD_API_CALIBRATION_CONTRIBUTION_H

#include "api/calibration/calibrator_record.h"

enum {
    QD_UNNAMED_SESSION_TTL = 24 * 60 * 60,
};

/* Data that was reduced outside any lock, for one calibrator. */
typedef struct qd_contribution {
    const char *name;
    const qd_settings_args *asked;
    /* How it was reduced: over the scheme's axes, and with a histogram if the method keeps one. */
    qd_calibrator_settings reduced_with;
    qd_summary summary;
    bool is_batch;      /* The daemon reduced it, by the settings that were then stored. If not, it is from a file. */
    const float *amaxs; /* A file's, or NULL. A batch's follow from its summary. */
    /* In place of all but `name` and `asked`: a batch so small that qd_contribute reduces it under the lock. */
    const qd_tensor *unreduced;
    const char *field; /* What errors call it. */
} qd_contribution;

/* QD_TOO_LARGE past the limit for a calibrator, or, with those already in `*call_total`, for a call. */
qd_status qd_count_channels(const qd_shape *channels, size_t *call_total, qd_error *err);

/* Readies `out` for a batch of `shape`, all but its summary. `stored` is NULL if the calibrator does not exist yet. */
qd_status qd_plan_batch(const char *name, const qd_settings_args *asked, const qd_stored_calibrator *stored,
                        const qd_shape *shape, size_t *call_channels, qd_contribution *out, qd_error *err);

/* What `stored`, which may be NULL or `out`, becomes with `added`. */
qd_status qd_apply_contribution(qd_arena *arena, const qd_contribution *added, const qd_stored_calibrator *stored,
                                qd_stored_calibrator *out, qd_error *err);

/* Writes `record`, to which `added` has been applied, and extends its history. */
qd_status qd_store_contribution(qd_txn *txn, qd_arena *arena, const char *session, const qd_contribution *added,
                                qd_calibrator_record *record, qd_error *err);

/* Commits all or none, and answers as /calibrate does. A session that this makes has `ttl_seconds`. */
qd_status qd_contribute(qd_call *call, const char *session, int64_t ttl_seconds, const qd_contribution *items,
                        size_t count, qd_error *err);

/* Whether a refusal comes from what is stored, which may have changed since a first try with the same key. */
static inline bool qd_is_refusal_by_state(qd_status status)
{
    return status == QD_CONFLICT || status == QD_FROZEN;
}

/* Fails with the refusal that is in `err`, unless the call is a retry that has a first reply to get. */
qd_status qd_refuse_unless_retried(qd_call *call, const char *session, qd_error *err);

#endif
