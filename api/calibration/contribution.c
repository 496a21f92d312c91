#include "api/calibration/contribution.h"

#include "api/calibration/describe.h"
#include "core/calibrate/reducer.h"

qd_status qd_count_channels(const qd_shape *channels, size_t *call_total, qd_error *err)
{
    const size_t count = qd_shape_count(channels);
    if (count > QD_MAX_CHANNELS)
        return qd_fail(err, QD_TOO_LARGE, "axis", "keeps %zu channels, and a calibrator holds %d; keep fewer axes",
                       count, QD_MAX_CHANNELS);
    *call_total += count;
    if (*call_total > QD_MAX_CALL_CHANNELS)
        return qd_fail(err, QD_TOO_LARGE, "axis", "keeps over %d channels in this call; send fewer tensors at a time",
                       QD_MAX_CALL_CHANNELS);
    return QD_OK;
}

/* Finds the calibrator that a contribution goes to: `stored`, provided that `asked` agrees with its settings, or a new
 * calibrator if `stored` is NULL. */
static qd_status resolve(const qd_settings_args *asked, const qd_stored_calibrator *stored, size_t rank,
                         qd_stored_calibrator *out, qd_error *err)
{
    if (!stored)
        return qd_calibrator_from_args(asked, out, err);
    *out = *stored;
    return qd_check_same_settings(asked, stored, rank, err);
}

qd_status qd_plan_batch(const char *name, const qd_settings_args *asked, const qd_stored_calibrator *stored,
                        const qd_shape *shape, size_t *call_channels, qd_contribution *out, qd_error *err)
{
    qd_stored_calibrator target;
    qd_layout layout;
    QD_TRY(resolve(asked, stored, shape->rank, &target, err));
    QD_TRY(qd_batch_layout(&target.settings.scheme, shape, &layout, err));
    size_t inputs = 0;
    if (qd_keeps_moments(&target.settings))
        QD_TRY(qd_batch_inputs(shape, &inputs, err));
    *out = (qd_contribution){
        .name = name, .asked = asked, .reduced_with = target.settings, .is_batch = true, .moments.inputs = inputs};
    return qd_count_channels(&layout.group_shape, call_channels, err);
}

bool qd_batch_fits(const qd_contribution *batch, const qd_calibrator_settings *settings)
{
    return qd_same_axes(&settings->scheme, &batch->reduced_with.scheme, batch->summary.rank) &&
           (!qd_keeps_histogram(settings) || qd_keeps_histogram(&batch->reduced_with)) &&
           (!qd_keeps_moments(settings) || qd_keeps_moments(&batch->reduced_with)) &&
           (!qd_keeps_sums(settings) || qd_keeps_sums(&batch->reduced_with));
}

static qd_status check_entry_fits(const qd_contribution *added, const qd_stored_calibrator *target, qd_error *err)
{
    const qd_calibrator_settings *settings = &target->settings;
    if (!qd_same_axes(&settings->scheme, &added->reduced_with.scheme, added->summary.rank))
        return qd_fail(err, QD_CONFLICT, "axis", "is %s in the file but %s in the calibrator; reduce along the same",
                       qd_axes_text(&added->reduced_with.scheme).text, qd_axes_text(&settings->scheme).text);
    if (qd_keeps_histogram(settings) && !qd_keeps_histogram(&added->reduced_with))
        return qd_fail(err, QD_CONFLICT, "histogram", "the calibrator keeps one, and the file has none; add buckets");
    if (qd_keeps_moments(settings) && added->summary.inputs == 0)
        return qd_fail(err, QD_CONFLICT, "inputs", "the calibrator keeps moments, and the file has none; add them");
    if (!qd_keeps_moments(settings) && added->summary.inputs > 0)
        return qd_fail(err, QD_CONFLICT, "method",
                       "the file has moments, which method=%s does not keep; give the entry the method moments, and a "
                       "name that no other calibrator has",
                       qd_method_names[settings->method]);
    if (qd_keeps_sums(settings) && !added->summary.sums)
        return qd_fail(err, QD_CONFLICT, "sums",
                       "the calibrator keeps a mean, and the file has no sums; add them, or send the batches "
                       "themselves to /calibrate");
    if (target->track_amax && !added->amaxs)
        return qd_fail(err, QD_CONFLICT, "amaxs", "the calibrator has track_amax, and the file has no amaxs; add them");
    if (qd_keeps_average(settings) && !added->summary.peak)
        return qd_fail(err, QD_CONFLICT, "method",
                       "the calibrator is a moving_average, and the file holds plain extremes; send the batches "
                       "themselves to /calibrate");
    return QD_OK;
}

qd_status qd_apply_contribution(qd_arena *arena, const qd_contribution *added, const qd_stored_calibrator *stored,
                                qd_stored_calibrator *out, qd_error *err)
{
    const qd_summary *summary = &added->summary;
    size_t rank = stored && stored->summary.batches > 0 ? stored->summary.rank : QD_UNKNOWN_RANK;
    if (summary->batches > 0)
        rank = summary->rank;

    qd_stored_calibrator target;
    QD_TRY(resolve(added->asked, stored, rank, &target, err));
    QD_TRY(qd_check_not_frozen(&target, err));
    if (added->is_batch && !qd_batch_fits(added, &target.settings))
        return qd_fail(err, QD_BUSY, NULL,
                       "was made or deleted while this batch arrived, so its settings changed; send the batch again");
    if (!added->is_batch && summary->batches > 0)
        QD_TRY(check_entry_fits(added, &target, err));
    QD_TRY(qd_summary_check_values(&target.settings, summary, NULL, err));
    QD_TRY(qd_summary_merge(arena, &target.settings, &target.summary, summary, &target.summary, err));
    *out = target;
    return QD_OK;
}

qd_status qd_store_contributions(qd_txn *txn, qd_arena *arena, const char *session, const qd_contribution *added,
                                 qd_calibrator_record *records, size_t count, qd_error *err)
{
    QD_TRY(qd_put_calibrators(txn, arena, session, records, count, err));
    qd_record *additions = QD_TRY_NEW(qd_arena_alloc(arena, count, sizeof *additions, err));
    size_t tracked = 0;
    for (size_t i = 0; i < count; i++) {
        const qd_summary *summary = &added[i].summary;
        if (!records[i].stored.track_amax || summary->batches == 0)
            continue;
        const float *amaxs = added[i].is_batch ? QD_TRY_NEW(qd_observed_amaxs(arena, summary, err)) : added[i].amaxs;
        const size_t size = (size_t)summary->batches * qd_summary_groups(summary) * sizeof *amaxs;
        additions[tracked++] = (qd_record){added[i].name, .state = {(const uint8_t *)amaxs, size}};
    }
    return qd_store_append_histories(txn, arena, session, additions, tracked, err);
}
