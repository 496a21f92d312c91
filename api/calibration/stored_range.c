#include "api/calibration/stored_range.h"

#include "api/calibration/threshold_cache.h"
#include "api/calibration/update.h"
#include "core/calibrate/reducer.h"

/* The range that a calibrator gives, with the settings that chose it. */
typedef struct calibrated_range {
    qd_calibrator_settings settings;
    qd_chosen_range chosen;
} calibrated_range;

/* `scheme` overrides the calibrator's own, and may be NULL. It may name another axis than the calibrator's, as long as
 * `input` has the same channels along that axis. */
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

qd_status qd_with_calibrated_range(qd_call *call, const qd_calibrated *request, qd_error *err)
{
    qd_calibrator_list list;
    QD_TRY(qd_read_calibrators(call, request->session, request->name, QD_READ_SUMMARY, &list, err));
    calibrated_range range;
    const qd_status status = range_for_input(call, &list.items[0].stored, request->scheme, request->input, &range, err);
    QD_TRY(qd_about_calibrator(request->name, status, err));
    const qd_range given = qd_range_of(&range.chosen);
    return request->use(call, request->args, &range.settings.scheme, &given, err);
}

typedef struct observation {
    const qd_calibrated *request;
    bool has_reply;
    calibrated_range range; /* The range that the reply was made with. */
} observation;

static bool is_same_range(const calibrated_range *a, const calibrated_range *b, size_t rank)
{
    const size_t size = qd_tensor_size(&a->chosen.min);
    return !qd_settings_difference(&a->settings, &b->settings, rank, NULL) &&
           memcmp(a->chosen.min.data, b->chosen.min.data, size) == 0 &&
           memcmp(a->chosen.max.data, b->chosen.max.data, size) == 0;
}

static qd_status answer_observation(qd_call *call, const qd_stored_calibrator *merged, void *state, qd_error *err)
{
    observation *seen = state;
    const qd_calibrated *request = seen->request;
    calibrated_range range;
    QD_TRY(qd_about_calibrator(request->name, range_for_input(call, merged, NULL, request->input, &range, err), err));
    /* Another call's batch often leaves the range where it was, and then the reply that is already made is right. */
    if (seen->has_reply && is_same_range(&range, &seen->range, request->input->shape.rank))
        return QD_OK;
    if (seen->has_reply)
        QD_TRY(qd_call_restart_reply(call, err));
    seen->has_reply = true;
    seen->range = range;
    const qd_range given = qd_range_of(&seen->range.chosen);
    QD_TRY(request->use(call, request->args, &seen->range.settings.scheme, &given, err));
    return qd_call_encode_reply(call, err);
}

qd_status qd_with_observed_range(qd_call *call, const qd_calibrated *request, const qd_method_args *settings,
                                 qd_error *err)
{
    const qd_settings_args asked = {*settings, *request->scheme};
    const qd_update update = {
        .session = request->session,
        .items = &(qd_contribution){.name = request->name, .asked = &asked},
        .count = 1,
        .batch = request->input,
        .field = "input",
        .answer = answer_observation,
        .state = &(observation){.request = request},
    };
    return qd_update_calibrators(call, &update, err);
}

static qd_status recall_range(qd_call *call, const qd_calibrated *request, const qd_method_args *settings,
                              qd_calibrator_record *record, calibrated_range *out, qd_error *err)
{
    if (record->stored.summary.count == 0) {
        const qd_settings_args asked = {*settings, *request->scheme};
        const qd_stored_calibrator *empty = qd_calibrator_if_found(record);
        qd_contribution batch;
        size_t channels = 0;
        record->stored.frozen = false;
        QD_TRY(qd_plan_batch(request->name, &asked, empty, &request->input->shape, &channels, &batch, err));
        QD_TRY(qd_reduce(&call->context, &batch.reduced_with, request->input, "input", &batch.summary, err));
        QD_TRY(qd_apply_contribution(call->context.arena, &batch, empty, &record->stored, err));
    }
    return range_for_input(call, &record->stored, NULL, request->input, out, err);
}

qd_status qd_with_recalled_range(qd_call *call, const qd_calibrated *request, const qd_method_args *settings,
                                 qd_error *err)
{
    qd_calibrator_record record = {.name = request->name};
    calibrated_range range;
    QD_TRY(qd_read_named_calibrators(call, request->session, QD_READ_SUMMARY, &record, 1, err));
    QD_TRY(qd_about_calibrator(request->name, recall_range(call, request, settings, &record, &range, err), err));
    const qd_range given = qd_range_of(&range.chosen);
    return request->use(call, request->args, &range.settings.scheme, &given, err);
}

static qd_status mean_for_input(qd_arena *arena, const qd_stored_calibrator *stored, const qd_shape *input,
                                qd_tensor *out, qd_error *err)
{
    const qd_scheme *scheme = &stored->settings.scheme;
    const qd_summary *summary = &stored->summary;
    if (!qd_keeps_sums(&stored->settings))
        return qd_fail(err, QD_CONFLICT, "dtype",
                       "binary takes a calibrator's mean as its threshold, and method=%s keeps none; calibrate another "
                       "name with method=mean and axis=-1, or leave session out",
                       qd_method_names[stored->settings.method]);
    QD_TRY(qd_check_not_empty(stored, "send it a batch first", err));
    if (scheme->axis_count == 0)
        return qd_summary_means(arena, summary, out, err);
    if (scheme->axis_count > 1 || (scheme->axes[0] != -1 && scheme->axes[0] != (int)summary->rank - 1))
        return qd_fail(err, QD_CONFLICT, "axis",
                       "is %s in the calibrator, and binary has its thresholds along the last axis; calibrate another "
                       "name with axis=-1",
                       qd_axes_text(scheme).text);
    if (input->rank == 0 || input->dims[input->rank - 1] != summary->channels.dims[0])
        return qd_fail(err, QD_CONFLICT, "input",
                       "has shape %s, but the calibrator has %zu channels; send a tensor whose last axis is that long",
                       qd_shape_text(input).text, summary->channels.dims[0]);
    return qd_summary_means(arena, summary, out, err);
}

qd_status qd_read_mean(qd_call *call, const char *session, const char *name, const qd_shape *input, qd_tensor *out,
                       qd_error *err)
{
    qd_calibrator_list list;
    QD_TRY(qd_read_calibrators(call, session, name, QD_READ_SUMMARY, &list, err));
    return qd_about_calibrator(name, mean_for_input(call->context.arena, &list.items[0].stored, input, out, err), err);
}
