/* Reads and writes calibrators as records of the store. */
#ifndef QD_API_CALIBRATION_CALIBRATOR_RECORD_H
#define QD_API_CALIBRATION_CALIBRATOR_RECORD_H

#include "api/calibration/settings_args.h"

typedef struct qd_calibrator_record {
    const char *name;
    int64_t version;
    qd_stored_calibrator stored;
    qd_bytes amaxs; /* The history that track_amax keeps. Empty unless it was read with QD_READ_AMAXS. */
    int64_t blob;   /* The blob with its moments. 0 if it has none, or was read with QD_READ_SETTINGS. */
} qd_calibrator_record;

/* How much of a calibrator to read. Each depth includes those before it. */
typedef enum qd_depth { QD_READ_SETTINGS, QD_READ_SUMMARY, QD_READ_AMAXS } qd_depth;

typedef struct qd_calibrator_query {
    qd_arena *arena;
    const char *session;
    qd_depth depth;
} qd_calibrator_query;

/* Fills in each record from its `name`. A missing calibrator or session is no error, and leaves `version` at 0. */
qd_status qd_find_calibrators(qd_txn *txn, const qd_calibrator_query *query, qd_calibrator_record *records,
                              size_t count, qd_error *err);

/* Runs qd_find_calibrators in a read transaction of its own. */
qd_status qd_read_named_calibrators(qd_call *call, const char *session, qd_depth depth, qd_calibrator_record *records,
                                    size_t count, qd_error *err);

/* Work on a slice: `count` records that have been read to the depth QD_READ_SUMMARY, from the name at the place `first`
 * on. They lie in `scratch`, which is freed when the work returns. */
typedef qd_status (*qd_slice_work)(qd_txn *txn, qd_arena *scratch, qd_calibrator_record *records, size_t first,
                                   size_t count, void *state, qd_error *err);

/* Runs qd_find_calibrators and then `work` on one slice of `names` after another. A small call may name many large
 * calibrators, and this has only about a megabyte of them in memory at a time. */
qd_status qd_for_each_slice(qd_txn *txn, qd_arena *arena, const char *session, const char *const *names, size_t count,
                            qd_slice_work work, void *state, qd_error *err);

/* The calibrator in a record that qd_find_calibrators has filled in, or NULL if it is missing. */
static inline const qd_stored_calibrator *qd_calibrator_if_found(const qd_calibrator_record *record)
{
    return record->version != 0 ? &record->stored : NULL;
}

/* Reads a calibrator to the depth QD_READ_SUMMARY in a transaction of its own, and adds its blob to `lease`.
 * QD_NOT_FOUND if the calibrator or the session is missing. */
qd_status qd_lease_calibrator(qd_lease *lease, qd_arena *arena, const char *session, const char *name,
                              qd_calibrator_record *out, qd_error *err);

/* Stores each record's settings, summary and blob's id, but not `amaxs`, and sets its `version`. */
qd_status qd_put_calibrators(qd_txn *txn, qd_arena *arena, const char *session, qd_calibrator_record *records,
                             size_t count, qd_error *err);

typedef struct qd_calibrator_list {
    qd_calibrator_record *items; /* In the order of their names' bytes. */
    size_t count;
} qd_calibrator_list;

/* Lists the calibrator called `name`, or all in the session if `name` is NULL. A missing one gives QD_NOT_FOUND. */
qd_status qd_list_calibrators(qd_txn *txn, const qd_calibrator_query *query, const char *name, qd_calibrator_list *out,
                              qd_error *err);

/* Runs qd_list_calibrators in a read transaction of its own. The session must exist, and the read postpones its
 * expiry. */
qd_status qd_read_calibrators(qd_call *call, const char *session, const char *name, qd_depth depth,
                              qd_calibrator_list *out, qd_error *err);

/* Returns `status`. If that is an error, the calibrator's name is first put before the detail in `err`. */
static inline qd_status qd_about_calibrator(const char *name, qd_status status, qd_error *err)
{
    if (status != QD_OK)
        qd_prefix_error(err, "calibrator '%s'", name);
    return status;
}

qd_status qd_check_not_frozen(const qd_stored_calibrator *stored, qd_error *err);
qd_status qd_check_not_empty(const qd_stored_calibrator *stored, const char *way_out, qd_error *err);

#endif
