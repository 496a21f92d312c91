#include "api/calibration/describe.h"

#include <math.h>

#include "api/calibration/threshold_cache.h"
#include "core/calibrate/loss.h"

float *qd_observed_amaxs(qd_arena *arena, const qd_summary *summary, qd_error *err)
{
    const size_t groups = qd_summary_groups(summary);
    float *amaxs = qd_arena_alloc(arena, groups, sizeof *amaxs, err);
    for (size_t group = 0; amaxs && group < groups; group++)
        amaxs[group] = qd_observed_amax(summary, group);
    return amaxs;
}

static void put_channels(qd_value *object, const char *name, const qd_summary *summary, const float *values)
{
    if (summary->count == 0)
        qd_put_null(object, name);
    else if (summary->channels.rank == 0)
        qd_put_float(object, name, values[0]);
    else
        qd_put_tensor(object, name, &(qd_tensor){QD_F32, summary->channels, values});
}

qd_status qd_put_progress(qd_arena *arena, qd_value *object, const qd_summary *summary, qd_error *err)
{
    const size_t groups = qd_summary_groups(summary);
    const float *observed = QD_TRY_NEW(qd_observed_amaxs(arena, summary, err));
    float *min = QD_TRY_NEW(qd_arena_zeroed(arena, groups, 2 * sizeof *min, err));
    float *max = min + groups;
    for (size_t group = 0; group < groups; group++) {
        if (qd_group_has_values(summary, group)) {
            min[group] = summary->min[group];
            max[group] = summary->max[group];
        }
    }
    qd_put_int(object, "batches", (int64_t)summary->batches);
    qd_put_int(object, "count", (int64_t)summary->count);
    qd_put_int(object, "skipped", (int64_t)summary->skipped);
    if (summary->inputs > 0) {
        qd_put_int(object, "inputs", (int64_t)summary->inputs);
        qd_put_int(object, "rows", (int64_t)qd_summary_rows(summary));
    }
    put_channels(object, "min", summary, min);
    put_channels(object, "max", summary, max);
    put_channels(object, "observed_amax", summary, observed);
    return QD_OK;
}

/* A range that is too wide for a float32 scale gets a null scale and not an error, so the client can still read the
 * extremes that caused it. `chosen` is NULL for an empty calibrator. */
static qd_status put_scale(const qd_context *context, qd_value *object, const qd_scheme *scheme,
                           const qd_chosen_range *chosen, qd_error *err)
{
    qd_tensor scale, zero_point;
    qd_status status = QD_NOT_FINITE;
    if (chosen) {
        const qd_range range = qd_range_of(chosen);
        status = qd_derive_scale(context, scheme, &range, &scale, &zero_point, err);
    }
    if (status != QD_OK && status != QD_NOT_FINITE)
        return status;
    qd_put_tensor(object, "scale", status == QD_OK ? &scale : NULL);
    qd_put_tensor(object, "zero_point", status == QD_OK ? &zero_point : NULL);
    return QD_OK;
}

/* Both members are null where the scale is, and where quantizing would overflow. */
static qd_status put_loss(const qd_context *context, qd_value *object, const qd_scheme *scheme,
                          const qd_summary *summary, const qd_chosen_range *chosen, qd_error *err)
{
    qd_loss loss;
    const qd_status status = chosen ? qd_estimate_loss(context, scheme, summary, chosen, &loss, err) : QD_NOT_FINITE;
    if (status == QD_NOT_FINITE) {
        qd_put_null(object, "sqnr_db");
        qd_put_null(object, "zeroed_share");
        return QD_OK;
    }
    QD_TRY(status);
    qd_put_double(object, "sqnr_db", loss.sqnr_db);
    qd_put_double(object, "zeroed_share", loss.zeroed_share);
    return QD_OK;
}

static qd_status put_mean(qd_arena *arena, qd_value *object, const qd_summary *summary, qd_error *err)
{
    qd_tensor means = {0};
    if (summary->count > 0)
        QD_TRY(qd_summary_means(arena, summary, &means, err));
    put_channels(object, "mean", summary, means.data);
    return QD_OK;
}

qd_status qd_put_description(const qd_call *call, qd_value *object, const qd_stored_calibrator *stored,
                             const qd_calibrator_settings *settings, qd_error *err)
{
    const qd_summary *summary = &stored->summary;
    const size_t rank = summary->batches > 0 ? summary->rank : QD_UNKNOWN_RANK;
    if (!qd_same_axes(&settings->scheme, &stored->settings.scheme, rank))
        return qd_fail(err, QD_CONFLICT, "axis", "is %s in the calibrator, and another needs new data; leave it out",
                       qd_axes_text(&stored->settings.scheme).text);

    qd_chosen_range range, *chosen = summary->count > 0 ? &range : NULL;
    if (chosen)
        QD_TRY(qd_recall_range(call, settings, summary, chosen, err));
    qd_put_tensor(object, "amax", chosen ? &chosen->amax : NULL);
    QD_TRY(put_scale(&call->context, object, &settings->scheme, chosen, err));
    if (qd_keeps_histogram(&stored->settings))
        QD_TRY(put_loss(&call->context, object, &settings->scheme, summary, chosen, err));
    if (qd_keeps_sums(settings))
        QD_TRY(put_mean(call->context.arena, object, summary, err));
    QD_TRY(qd_put_progress(call->context.arena, object, summary, err));
    if (qd_keeps_moments(settings) && summary->inputs == 0)
        qd_put_int(object, "rows", 0);
    qd_put_int_or_null(object, "rank", summary->batches > 0, (int64_t)summary->rank);
    qd_put_bool(object, "frozen", stored->frozen);
    qd_put_settings(object, settings, stored->track_amax);
    return QD_OK;
}

void qd_put_amaxs(qd_value *object, const qd_calibrator_record *record)
{
    const qd_summary *summary = &record->stored.summary;
    if (!record->stored.track_amax)
        return;
    if (summary->batches == 0) {
        qd_put_array(object, "amaxs");
        return;
    }
    qd_tensor amaxs = {QD_F32, qd_vector_shape((size_t)summary->batches), record->amaxs.data};
    for (size_t i = 0; i < summary->channels.rank; i++)
        amaxs.shape.dims[amaxs.shape.rank++] = summary->channels.dims[i];
    qd_put_tensor(object, "amaxs", &amaxs);
}

qd_status qd_put_histogram(qd_arena *arena, qd_value *object, const qd_stored_calibrator *stored, qd_error *err)
{
    if (!qd_keeps_histogram(&stored->settings))
        return qd_fail(err, QD_CONFLICT, "histogram", "none is kept; calibrate with method=percentile, entropy or mse");
    const qd_summary *summary = &stored->summary;
    const qd_shape shape = qd_vector_shape(summary->histogram.buckets);
    qd_tensor low_edges, high_edges, bucket_counts;
    const qd_bucket *buckets = QD_TRY_NEW(qd_histogram_by_magnitude(arena, &summary->histogram, err));
    float *low = QD_TRY_NEW(qd_tensor_new(arena, QD_F32, &shape, &low_edges, err));
    float *high = QD_TRY_NEW(qd_tensor_new(arena, QD_F32, &shape, &high_edges, err));
    int64_t *counts = QD_TRY_NEW(qd_tensor_new(arena, QD_I64, &shape, &bucket_counts, err));

    /* The reply lists buckets by rising value, and `buckets` has them by falling magnitude. So the negative ones fill
     * the list from its start, and the positive ones from its end. */
    for (size_t i = 0, start = 0, end = shape.dims[0]; i < shape.dims[0]; i++) {
        const uint32_t key = buckets[i].key;
        const bool negative = key >= QD_KEY_SIGN;
        const size_t place = negative ? start++ : --end;
        low[place] = fmaxf(qd_key_edge(key + negative), summary->min[0]) + 0.0F;
        high[place] = fminf(qd_key_edge(key + !negative), summary->max[0]) + 0.0F;
        counts[place] = (int64_t)buckets[i].count;
    }
    qd_value *histogram = qd_put_object(object, "histogram");
    qd_put_int(histogram, "zeros", (int64_t)summary->histogram.zeros);
    qd_put_tensor(histogram, "low", &low_edges);
    qd_put_tensor(histogram, "high", &high_edges);
    qd_put_tensor(histogram, "counts", &bucket_counts);
    return QD_OK;
}

qd_status qd_settings_for_list(qd_arena *arena, const qd_calibrator_list *list, const qd_reading_args *reading,
                               const qd_scheme_args *scheme, qd_calibrator_settings **settings, qd_error *err)
{
    *settings = QD_TRY_NEW(qd_arena_alloc(arena, list->count, sizeof **settings, err));
    bool any_histogram = false;
    for (size_t i = 0; i < list->count; i++)
        any_histogram |= qd_keeps_histogram(&list->items[i].stored.settings);
    for (size_t i = 0; i < list->count; i++) {
        const qd_stored_calibrator *stored = &list->items[i].stored;
        const bool is_asked = !any_histogram || qd_keeps_histogram(&stored->settings);
        const qd_status status =
            qd_settings_for_reading(stored, is_asked ? reading : NULL, scheme, &(*settings)[i], err);
        QD_TRY(qd_about_calibrator(list->items[i].name, status, err));
    }
    return QD_OK;
}
