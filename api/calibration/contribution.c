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

/* `stored` if `asked` agrees with it, or a new calibrator if there is none. */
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
    qd_shape channels;
    QD_TRY(resolve(asked, stored, shape->rank, &target, err));
    QD_TRY(qd_batch_channels(&target.settings.scheme, shape, &channels, err));
    *out = (qd_contribution){.name = name, .asked = asked, .reduced_with = target.settings, .is_batch = true};
    return qd_count_channels(&channels, call_channels, err);
}

static qd_status check_batch_fits(const qd_contribution *added, const qd_calibrator_settings *settings, qd_error *err)
{
    if (qd_same_axes(&settings->scheme, &added->reduced_with.scheme, added->summary.rank) &&
        (!qd_keeps_histogram(settings) || qd_keeps_histogram(&added->reduced_with)))
        return QD_OK;
    return qd_fail(err, QD_BUSY, NULL,
                   "was made or deleted while this batch arrived, so its settings changed; send the batch again");
}

static qd_status check_entry_fits(const qd_contribution *added, const qd_stored_calibrator *target, qd_error *err)
{
    const qd_calibrator_settings *settings = &target->settings;
    if (!qd_same_axes(&settings->scheme, &added->reduced_with.scheme, added->summary.rank))
        return qd_fail(err, QD_CONFLICT, "axis", "is %s in the file but %s in the calibrator; reduce along the same",
                       qd_axes_text(&added->reduced_with.scheme).text, qd_axes_text(&settings->scheme).text);
    if (qd_keeps_histogram(settings) && !qd_keeps_histogram(&added->reduced_with))
        return qd_fail(err, QD_CONFLICT, "histogram", "the calibrator keeps one, and the file has none; add buckets");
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
    if (added->is_batch)
        QD_TRY(check_batch_fits(added, &target.settings, err));
    else if (summary->batches > 0)
        QD_TRY(check_entry_fits(added, &target, err));
    QD_TRY(qd_summary_check_values(&target.settings, summary, NULL, err));
    QD_TRY(qd_summary_merge(arena, &target.settings, &target.summary, summary, &target.summary, err));
    *out = target;
    return QD_OK;
}

qd_status qd_store_contribution(qd_txn *txn, qd_arena *arena, const char *session, const qd_contribution *added,
                                qd_calibrator_record *record, qd_error *err)
{
    QD_TRY(qd_put_calibrator(txn, arena, session, record, err));
    if (!record->stored.track_amax || added->summary.batches == 0)
        return QD_OK;
    const float *amaxs = added->is_batch ? qd_observed_amaxs(arena, &added->summary, err) : added->amaxs;
    if (!amaxs)
        return qd_failure(err);
    const size_t size = (size_t)added->summary.batches * qd_summary_groups(&added->summary) * sizeof *amaxs;
    return qd_store_append_history(txn, session, added->name, (qd_bytes){(const uint8_t *)amaxs, size}, err);
}

typedef struct contributions {
    const qd_contribution *items;
    size_t count;
} contributions;

static qd_status reduce_now(const qd_context *context, const qd_contribution *batch, const qd_stored_calibrator *stored,
                            qd_contribution *out, qd_error *err)
{
    size_t channels = 0;
    const qd_status status =
        qd_plan_batch(batch->name, batch->asked, stored, &batch->unreduced->shape, &channels, out, err);
    QD_TRY(qd_about_calibrator(batch->name, status, err));
    return qd_reduce(context, &out->reduced_with, batch->unreduced, batch->field, &out->summary, err);
}

/* `query->arena` is scratch space. */
static qd_status commit_one(qd_call *call, qd_txn *txn, const qd_calibrator_query *query, const qd_contribution *added,
                            qd_value *calibrators, qd_error *err)
{
    qd_calibrator_record record;
    bool found = false;
    QD_TRY(qd_find_calibrator(txn, query, added->name, &record, &found, err));
    record.name = added->name;
    const qd_stored_calibrator *stored = found ? &record.stored : NULL;
    qd_contribution reduced;
    if (added->unreduced) {
        QD_TRY(reduce_now(&call->context, added, stored, &reduced, err));
        added = &reduced;
    }
    const qd_status status = qd_apply_contribution(query->arena, added, stored, &record.stored, err);
    QD_TRY(qd_about_calibrator(added->name, status, err));
    QD_TRY(qd_store_contribution(txn, query->arena, query->session, added, &record, err));
    return qd_put_progress(call->context.arena, qd_put_object(calibrators, added->name), &record.stored.summary, err);
}

static qd_status commit_all(qd_call *call, qd_txn *txn, const qd_session *session, void *state, qd_error *err)
{
    const contributions *all = state;
    qd_put_text(call->reply, "session", session->id);
    qd_value *calibrators = qd_put_object(call->reply, "calibrators");
    for (size_t i = 0; i < all->count; i++) {
        const qd_calibrator_query query = {qd_arena_sibling(call->context.arena, err), session->id, QD_READ_SUMMARY};
        if (!query.arena)
            return qd_failure(err);
        const qd_status status = commit_one(call, txn, &query, &all->items[i], calibrators, err);
        qd_arena_free(query.arena);
        QD_TRY(status);
    }
    return QD_OK;
}

qd_status qd_contribute(qd_call *call, const char *session, int64_t ttl_seconds, const qd_contribution *items,
                        size_t count, qd_error *err)
{
    contributions all = {items, count};
    const qd_write write = {QD_WRITE_CREATING, session, ttl_seconds, commit_all, &all};
    return qd_call_write(call, &write, err);
}

static qd_status refuse(qd_call *call, qd_txn *txn, const qd_session *session, void *state, qd_error *err)
{
    (void)call, (void)txn, (void)session;
    *err = *(const qd_error *)state;
    return qd_failure(err);
}

qd_status qd_refuse_unless_retried(qd_call *call, const char *session, qd_error *err)
{
    qd_error refusal = *err;
    const qd_write write = {.kind = QD_WRITE_EXISTING, .session = session, .work = refuse, .state = &refusal};
    return qd_call_write(call, &write, err);
}
