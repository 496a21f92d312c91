#include "api/calibration/stored_range.h"

#include "api/calibration/contribution.h"
#include "api/calibration/threshold_cache.h"
#include "core/calibrate/reducer.h"

/* A scheme, and the range that a calibrator gives it. */
typedef struct calibrated_range {
    qd_calibrator_settings settings;
    qd_chosen_range chosen;
} calibrated_range;

/* `scheme` may be NULL. It may name another axis than the calibrator's, for a tensor that is laid out otherwise. */
static qd_status range_for_input(const qd_call *call, const qd_stored_calibrator *stored, const qd_scheme_args *scheme,
                                 const qd_tensor *input, calibrated_range *out, qd_error *err)
{
    QD_TRY(qd_settings_for_reading(stored, NULL, scheme, &out->settings, err));
    QD_TRY(qd_check_not_empty(stored, "send it a batch first", err));
    qd_shape channels;
    QD_TRY(qd_scheme_scale_shape(&out->settings.scheme, &input->shape, &channels, err));
    if (!qd_shape_equal(&channels, &stored->summary.channels))
        return qd_fail(err, QD_CONFLICT, "input",
                       "has channels of shape %s along axis %s, but the calibrator's are %s; send a tensor with the "
                       "same channels",
                       qd_shape_text(&channels).text, qd_axes_text(&out->settings.scheme).text,
                       qd_shape_text(&stored->summary.channels).text);
    return qd_recall_range(call, &out->settings, &stored->summary, &out->chosen, err);
}

static qd_status use_range(qd_call *call, const qd_calibrated *request, const calibrated_range *range, qd_error *err)
{
    const qd_range given = qd_range_of(&range->chosen);
    return request->use(call, request->args, &range->settings.scheme, &given, err);
}

qd_status qd_with_calibrated_range(qd_call *call, const qd_calibrated *request, qd_error *err)
{
    qd_calibrator_list list;
    QD_TRY(qd_read_calibrators(call, request->session, request->name, QD_READ_SUMMARY, &list, err));
    calibrated_range range;
    const qd_status status = range_for_input(call, &list.items[0].stored, request->scheme, request->input, &range, err);
    QD_TRY(qd_about_calibrator(request->name, status, err));
    return use_range(call, request, &range, err);
}

/* Other writers wait for the commit, so the answer is worked out before it, from a snapshot. It is worked out again
 * under the lock only if another call has moved the range in between. */
typedef struct observation {
    const qd_calibrated *request;
    qd_calibrator_query query;
    qd_calibrator_record record;
    bool found;
    qd_contribution batch;
    calibrated_range range; /* That the reply was made with. */
} observation;

static qd_status read_record(qd_txn *txn, void *state, qd_error *err)
{
    observation *seen = state;
    QD_TRY(qd_find_calibrator(txn, &seen->query, seen->request->name, &seen->record, &seen->found, err));
    seen->record.name = seen->request->name;
    return QD_OK;
}

static qd_status add_batch(qd_call *call, observation *seen, calibrated_range *range, qd_error *err)
{
    qd_stored_calibrator *stored = &seen->record.stored;
    qd_status status =
        qd_apply_contribution(call->context.arena, &seen->batch, seen->found ? stored : NULL, stored, err);
    if (status == QD_OK)
        status = range_for_input(call, stored, NULL, seen->request->input, range, err);
    return qd_about_calibrator(seen->request->name, status, err);
}

static bool is_same_range(const calibrated_range *a, const calibrated_range *b, size_t rank)
{
    const size_t size = qd_tensor_size(&a->chosen.min);
    return !qd_settings_difference(&a->settings, &b->settings, rank) &&
           memcmp(a->chosen.min.data, b->chosen.min.data, size) == 0 &&
           memcmp(a->chosen.max.data, b->chosen.max.data, size) == 0;
}

static qd_status catch_up(qd_call *call, observation *seen, qd_error *err)
{
    calibrated_range range;
    QD_TRY(add_batch(call, seen, &range, err));
    if (is_same_range(&range, &seen->range, seen->batch.summary.rank))
        return QD_OK;
    QD_TRY(qd_call_restart_reply(call, err));
    return use_range(call, seen->request, &range, err);
}

static qd_status commit(qd_call *call, qd_txn *txn, const qd_session *session, void *state, qd_error *err)
{
    observation *expected = state, now = *expected;
    QD_TRY(read_record(txn, &now, err));
    const bool unchanged =
        now.found == expected->found && (!now.found || now.record.version == expected->record.version);
    if (!unchanged)
        QD_TRY(catch_up(call, &now, err));
    return qd_store_contribution(txn, call->context.arena, session->id, &now.batch,
                                 unchanged ? &expected->record : &now.record, err);
}

static qd_status answer_from_snapshot(qd_call *call, const qd_settings_args *asked, observation *seen, qd_error *err)
{
    const qd_calibrated *request = seen->request;
    qd_contribution *batch = &seen->batch;
    QD_TRY(qd_store_read(call->service->store, read_record, seen, err));
    size_t channels = 0;
    const qd_status status = qd_plan_batch(request->name, asked, seen->found ? &seen->record.stored : NULL,
                                           &request->input->shape, &channels, batch, err);
    QD_TRY(qd_about_calibrator(request->name, status, err));
    QD_TRY(qd_reduce(&call->context, &batch->reduced_with, request->input, "input", &batch->summary, err));
    QD_TRY(add_batch(call, seen, &seen->range, err));
    QD_TRY(use_range(call, request, &seen->range, err));
    return qd_call_encode_reply(call, err);
}

qd_status qd_with_observed_range(qd_call *call, const qd_calibrated *request, const qd_method_args *settings,
                                 qd_error *err)
{
    const qd_settings_args asked = {*settings, *request->scheme};
    observation seen = {.request = request, .query = {call->context.arena, request->session, QD_READ_SUMMARY}};
    const qd_status status = answer_from_snapshot(call, &asked, &seen, err);
    if (seen.found && qd_is_refusal_by_state(status))
        return qd_refuse_unless_retried(call, request->session, err);
    QD_TRY(status);
    const qd_write write = {.kind = QD_WRITE_CREATING, .session = request->session, .work = commit, .state = &seen};
    return qd_call_write(call, &write, err);
}
