/* The routes that make, read, list, reset, freeze and delete a session's calibrators. */
#include <inttypes.h>
#include <stdio.h>

#include "api/calibration/calibrator_locks.h"
#include "api/calibration/describe.h"
#include "api/routes/routes.h"

/* The routes share this struct. The table of fields of each route names the members that it uses. */
typedef struct calibrator_args {
    qd_text_arg session; /* It comes first, for qd_handle_write. */
    qd_text_arg name;
    qd_settings_args settings;
    qd_reading_args reading;
    qd_bool_arg histogram;
    qd_bool_arg amaxs;
    qd_bool_arg frozen;
} calibrator_args;

#define SESSION_FIELD QD_FIELD(calibrator_args, session, SESSION), .required = true, .help = "The session."
#define NAME_FIELD QD_FIELD(calibrator_args, name, NAME), .required = true, .help = "The calibrator, percent-encoded."
#define AMAXS_FIELD                                                                                                    \
    QD_FIELD(calibrator_args, amaxs, BOOL), .fallback = "true",                                                        \
                                            .help = "False leaves out the history that track_amax keeps."

static const qd_field get_fields[] = {
    {SESSION_FIELD},
    {NAME_FIELD},
    {QD_FIELD(calibrator_args, reading, GROUP), .fields = qd_reading_fields},
    {QD_FIELD(calibrator_args, settings.scheme, GROUP), .fields = qd_scheme_fields},
    {QD_FIELD(calibrator_args, histogram, BOOL), .fallback = "false", .help = "Add the histogram's occupied bins."},
    {AMAXS_FIELD},
    {0},
};

static const qd_field list_fields[] = {
    {SESSION_FIELD},
    {QD_FIELD(calibrator_args, reading, GROUP), .fields = qd_reading_fields},
    {QD_FIELD(calibrator_args, settings.scheme, GROUP), .fields = qd_scheme_fields},
    {0},
};

static const qd_field put_fields[] = {
    {SESSION_FIELD}, {NAME_FIELD}, {QD_FIELD(calibrator_args, settings, GROUP), .fields = qd_settings_fields},
    {AMAXS_FIELD},   {0},
};

static const qd_field delete_fields[] = {{SESSION_FIELD}, {NAME_FIELD}, {0}};

static const qd_field reset_fields[] = {
    {SESSION_FIELD},
    {QD_FIELD(calibrator_args, name, NAME), .help = "The calibrator to reset; all of them if absent."},
    {0},
};

static const qd_field freeze_fields[] = {
    {SESSION_FIELD},
    {QD_FIELD(calibrator_args, name, NAME), .help = "The calibrator to freeze; all that exist if absent."},
    {QD_FIELD(calibrator_args, frozen, BOOL), .fallback = "true", .help = "False undoes it."},
    {0},
};

static qd_depth depth_of(const calibrator_args *args)
{
    return args->amaxs.value ? QD_READ_AMAXS : QD_READ_SUMMARY;
}

static qd_status answer_with(qd_call *call, const char *session, const qd_calibrator_record *record,
                             const qd_calibrator_settings *settings, qd_error *err)
{
    qd_put_text(call->reply, "session", session);
    qd_put_text(call->reply, "name", record->name);
    QD_TRY(qd_put_description(call, call->reply, &record->stored, settings, err));
    if (depth_of(call->args) == QD_READ_AMAXS)
        qd_put_amaxs(call->reply, record);
    if (!qd_calibrator_if_found(record))
        return QD_OK;
    char tag[24];
    snprintf(tag, sizeof tag, "\"%" PRId64 "\"", record->version);
    return qd_call_add_header(call, "ETag", tag, err);
}

static qd_status handle_get(qd_call *call, const void *untyped, qd_error *err)
{
    const calibrator_args *args = untyped;
    qd_calibrator_list list;
    QD_TRY(qd_read_calibrators(call, args->session.value, args->name.value, depth_of(args), &list, err));
    const qd_calibrator_record *record = list.items;

    qd_calibrator_settings settings;
    qd_status status = qd_settings_for_reading(&record->stored, &args->reading, &args->settings.scheme, &settings, err);
    if (status == QD_OK)
        status = answer_with(call, args->session.value, record, &settings, err);
    if (status == QD_OK && args->histogram.value)
        status = qd_put_histogram(call->context.arena, call->reply, &record->stored, err);
    return qd_about_calibrator(record->name, status, err);
}

static qd_status handle_list(qd_call *call, const void *untyped, qd_error *err)
{
    const calibrator_args *args = untyped;
    qd_calibrator_list list;
    qd_calibrator_settings *settings = NULL;
    QD_TRY(qd_read_calibrators(call, args->session.value, NULL, QD_READ_SUMMARY, &list, err));
    QD_TRY(qd_settings_for_list(call->context.arena, &list, &args->reading, &args->settings.scheme, &settings, err));

    qd_put_text(call->reply, "session", args->session.value);
    qd_value *calibrators = qd_put_object(call->reply, "calibrators");
    for (size_t i = 0; i < list.count; i++) {
        const qd_calibrator_record *record = &list.items[i];
        qd_value *object = qd_put_object(calibrators, record->name);
        const qd_status status = qd_put_description(call, object, &record->stored, &settings[i], err);
        QD_TRY(qd_about_calibrator(record->name, status, err));
    }
    return QD_OK;
}

/* A calibrator that already exists keeps its data, so several workers can each PUT the calibrator that they share. */
static qd_status create_calibrator(qd_call *call, qd_txn *txn, const qd_session *session, void *state, qd_error *err)
{
    const calibrator_args *args = state;
    const qd_calibrator_query query = {call->context.arena, session->id, depth_of(args)};
    qd_calibrator_record record = {.name = args->name.value};
    QD_TRY(qd_find_calibrators(txn, &query, &record, 1, err));
    if (qd_calibrator_if_found(&record)) {
        const qd_summary *summary = &record.stored.summary;
        const size_t rank = summary->batches > 0 ? summary->rank : QD_UNKNOWN_RANK;
        const qd_status status = qd_check_same_settings(&args->settings, &record.stored, rank, err);
        QD_TRY(qd_about_calibrator(record.name, status, err));
    } else {
        QD_TRY(qd_calibrator_from_args(&args->settings, &record.stored, err));
        QD_TRY(qd_settings_check_new(&record.stored.settings, err));
        QD_TRY(qd_put_calibrators(txn, query.arena, session->id, &record, 1, err));
    }
    return answer_with(call, session->id, &record, &record.stored.settings, err);
}

/* A calibrator that has been deleted since is shown as the call made it, but with no ETag. */
static qd_status recall_creation(qd_call *call, const void *untyped, const char *session, qd_error *err)
{
    const calibrator_args *args = untyped;
    qd_calibrator_record record = {.name = args->name.value};
    QD_TRY(qd_read_named_calibrators(call, session, depth_of(args), &record, 1, err));
    if (!qd_calibrator_if_found(&record))
        QD_TRY(qd_calibrator_from_args(&args->settings, &record.stored, err));
    return answer_with(call, session, &record, &record.stored.settings, err);
}

static qd_status delete_calibrator(qd_call *call, qd_txn *txn, const qd_session *session, void *state, qd_error *err)
{
    const calibrator_args *args = state;
    qd_put_text(call->reply, "session", session->id);
    qd_put_text(call->reply, "name", args->name.value);
    qd_put_bool(call->reply, "deleted", true);
    return qd_store_delete_record(txn, QD_RECORD_CALIBRATOR, session->id, args->name.value, err);
}

/* Makes the reply of /reset and /freeze. */
static qd_status answer_with_changed(qd_call *call, const char *session, const qd_calibrator_list *list, qd_error *err)
{
    qd_put_text(call->reply, "session", session);
    qd_value *calibrators = qd_put_object(call->reply, "calibrators");
    for (size_t i = 0; i < list->count; i++) {
        qd_value *object = qd_put_object(calibrators, list->items[i].name);
        QD_TRY(qd_put_progress(call->context.arena, object, &list->items[i].stored.summary, err));
        qd_put_bool(object, "frozen", list->items[i].stored.frozen);
    }
    return QD_OK;
}

static qd_status reset_calibrators(qd_call *call, qd_txn *txn, const qd_session *session, void *state, qd_error *err)
{
    const calibrator_args *args = state;
    /* At this depth a record comes back with an empty summary and no blob, so storing it again resets the
     * calibrator. */
    const qd_calibrator_query query = {call->context.arena, session->id, QD_READ_SETTINGS};
    qd_calibrator_list list;
    QD_TRY(qd_list_calibrators(txn, &query, args->name.value, &list, err));
    for (size_t i = 0; i < list.count; i++) {
        qd_calibrator_record *record = &list.items[i];
        QD_TRY(qd_about_calibrator(record->name, qd_check_not_frozen(&record->stored, err), err));
        if (record->stored.track_amax)
            QD_TRY(qd_store_clear_history(txn, session->id, record->name, err));
    }
    QD_TRY(qd_put_calibrators(txn, query.arena, session->id, list.items, list.count, err));
    return answer_with_changed(call, session->id, &list, err);
}

static qd_status freeze_calibrators(qd_call *call, qd_txn *txn, const qd_session *session, void *state, qd_error *err)
{
    const calibrator_args *args = state;
    const qd_calibrator_query query = {call->context.arena, session->id, QD_READ_SUMMARY};
    qd_calibrator_list list;
    QD_TRY(qd_list_calibrators(txn, &query, args->name.value, &list, err));
    qd_calibrator_record *changed = QD_TRY_NEW(qd_arena_alloc(query.arena, list.count, sizeof *changed, err));
    size_t count = 0;
    for (size_t i = 0; i < list.count; i++) {
        qd_calibrator_record *record = &list.items[i];
        if (record->stored.frozen == args->frozen.value)
            continue;
        record->stored.frozen = args->frozen.value;
        changed[count++] = *record;
    }
    QD_TRY(qd_put_calibrators(txn, query.arena, session->id, changed, count, err));
    return answer_with_changed(call, session->id, &list, err);
}

/* A calibrator that has been deleted since is left out. */
static qd_status recall_changed(qd_call *call, const void *untyped, const char *session, qd_error *err)
{
    const calibrator_args *args = untyped;
    qd_calibrator_list list;
    const qd_status status = qd_read_calibrators(call, session, args->name.value, QD_READ_SUMMARY, &list, err);
    if (status == QD_NOT_FOUND)
        list.count = 0;
    else
        QD_TRY(status);
    return answer_with_changed(call, session, &list, err);
}

static qd_status handle_write(qd_call *call, const void *untyped, qd_error *err)
{
    const calibrator_args *args = untyped;
    qd_calibrator_lock lock = {args->session.value, &args->name.value, .name_count = args->name.value ? 1 : 0};
    qd_lock_calibrator(call->service->calibrator_locks, &lock);
    const qd_status status = qd_handle_write(call, args, err);
    qd_unlock_calibrator(call->service->calibrator_locks, &lock);
    return status;
}

const qd_route qd_calibrator_routes[] = {
    {
        .methods = QD_GET,
        .path = "/sessions/{session}/calibrators",
        .access = QD_READS_SESSION,
        .summary = "List a session's calibrators, each with its range and scale.",
        .flags = QD_ROUTE_ALWAYS_HEAVY,
        .fields = list_fields,
        .args_size = sizeof(calibrator_args),
        .handle = handle_list,
    },
    {
        .methods = QD_GET,
        .path = "/sessions/{session}/calibrators/{name}",
        .access = QD_READS_SESSION,
        .summary = "Read a calibrator's range and scale, or ask for another method's or scheme's with no new data.",
        .fields = get_fields,
        .args_size = sizeof(calibrator_args),
        .handle = handle_get,
    },
    {
        .methods = QD_PUT,
        .path = "/sessions/{session}/calibrators/{name}",
        .access = QD_WRITES_SESSION,
        .summary = "Make an empty calibrator, and its session if need be. One that exists and agrees is left as it is.",
        .fields = put_fields,
        .args_size = sizeof(calibrator_args),
        .handle = handle_write,
        .recall = recall_creation,
        .variant = &(const qd_write){.kind = QD_WRITE_CREATING, .work = create_calibrator},
    },
    {
        .methods = QD_DELETE,
        .path = "/sessions/{session}/calibrators/{name}",
        .access = QD_WRITES_SESSION,
        .summary = "Delete a calibrator.",
        .fields = delete_fields,
        .args_size = sizeof(calibrator_args),
        .handle = handle_write,
        .variant = &(const qd_write){.kind = QD_WRITE_REMOVING, .work = delete_calibrator},
    },
    {
        .methods = QD_POST,
        .path = "/sessions/{session}/reset",
        .access = QD_WRITES_SESSION,
        .summary = "Forget the data of one calibrator or of all, and keep the settings.",
        .fields = reset_fields,
        .args_size = sizeof(calibrator_args),
        .handle = handle_write,
        .recall = recall_changed,
        .variant = &(const qd_write){.kind = QD_WRITE_EXISTING, .work = reset_calibrators},
    },
    {
        .methods = QD_POST,
        .path = "/sessions/{session}/freeze",
        .access = QD_WRITES_SESSION,
        .summary = "Make one calibrator or all refuse batches, merges and resets.",
        .fields = freeze_fields,
        .args_size = sizeof(calibrator_args),
        .handle = handle_write,
        .recall = recall_changed,
        .variant = &(const qd_write){.kind = QD_WRITE_EXISTING, .work = freeze_calibrators},
    },
    {0},
};
