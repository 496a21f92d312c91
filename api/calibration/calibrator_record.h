/* Calibrators in the store. */
#ifndef QD_API_CALIBRATION_CALIBRATOR_RECORD_H
#define QD_API_CALIBRATION_CALIBRATOR_RECORD_H

#include "api/calibration/settings_args.h"

typedef struct qd_calibrator_record {
    const char *name;
    int64_t version;
    qd_stored_calibrator stored;
    qd_bytes amaxs; /* Its history, if that was asked for. */
} qd_calibrator_record;

/* How much to read. Each includes those before it. */
typedef enum qd_depth { QD_READ_SETTINGS, QD_READ_SUMMARY, QD_READ_AMAXS } qd_depth;

typedef struct qd_calibrator_query {
    qd_arena *arena;
    const char *session;
    qd_depth depth;
} qd_calibrator_query;

/* QD_NOT_FOUND if it is missing. */
qd_status qd_get_calibrator(qd_txn *txn, const qd_calibrator_query *query, const char *name, qd_calibrator_record *out,
                            qd_error *err);

/* The same, but a missing one only sets `*found` to false. */
qd_status qd_find_calibrator(qd_txn *txn, const qd_calibrator_query *query, const char *name, qd_calibrator_record *out,
                             bool *found, qd_error *err);

/* Sets `record->version`. The history is not written. */
qd_status qd_put_calibrator(qd_txn *txn, qd_arena *arena, const char *session, qd_calibrator_record *record,
                            qd_error *err);

typedef struct qd_calibrator_list {
    qd_calibrator_record *items; /* In the order of their names' bytes. */
    size_t count;
} qd_calibrator_list;

/* The one called `name`, or all of them if that is NULL. */
qd_status qd_list_calibrators(qd_txn *txn, const qd_calibrator_query *query, const char *name, qd_calibrator_list *out,
                              qd_error *err);

/* The same from a snapshot of its own, as a use of the session, which must exist. */
qd_status qd_read_calibrators(qd_call *call, const char *session, const char *name, qd_depth depth,
                              qd_calibrator_list *out, qd_error *err);

/* Returns `status`, having said in `err` which calibrator a refusal is about. */
static inline qd_status qd_about_calibrator(const char *name, qd_status status, qd_error *err)
{
    if (status != QD_OK)
        qd_prefix_error(err, "calibrator '%s'", name);
    return status;
}

qd_status qd_check_not_frozen(const qd_stored_calibrator *stored, qd_error *err);
qd_status qd_check_not_empty(const qd_stored_calibrator *stored, const char *way_out, qd_error *err);

#endif
