/* Writes calibrators as a state file. */
#include "api/calibration/state_file.h"
#include "api/formats/write.h"

static void put_entry(qd_value *entry, const qd_calibrator_record *record)
{
    const qd_stored_calibrator *stored = &record->stored;
    const qd_summary *summary = &stored->summary;
    qd_put_text(entry, "name", record->name);
    qd_put_settings(qd_put_object(entry, "settings"), &stored->settings, stored->track_amax);
    qd_put_int(entry, "batches", (int64_t)summary->batches);
    qd_put_int(entry, "rank", (int64_t)summary->rank);
    qd_put_shape(entry, "channels", &summary->channels);
    qd_put_int(entry, "count", (int64_t)summary->count);
    qd_put_int(entry, "skipped", (int64_t)summary->skipped);
    qd_put_bool(entry, "amaxs", stored->track_amax);
    if (qd_keeps_histogram(&stored->settings)) {
        qd_put_int(entry, "buckets", (int64_t)summary->histogram.buckets);
        qd_put_int(entry, "zeros", (int64_t)summary->histogram.zeros);
    }
}

static qd_status append_arrays(qd_buffer *parts, const qd_calibrator_record *record, qd_error *err)
{
    const qd_summary *summary = &record->stored.summary;
    const size_t size = qd_summary_groups(summary) * sizeof(float);
    const qd_bytes buckets = summary->histogram.bytes;
    QD_TRY(qd_buffer_append(&parts[QD_STATE_MIN], summary->min, size, err));
    QD_TRY(qd_buffer_append(&parts[QD_STATE_MAX], summary->max, size, err));
    QD_TRY(qd_buffer_append(&parts[QD_STATE_OBSERVED_AMAX], summary->peak, summary->peak ? size : 0, err));
    QD_TRY(qd_buffer_append(&parts[QD_STATE_AMAXS], record->amaxs.data, record->amaxs.size, err));
    return qd_buffer_append(&parts[QD_STATE_HISTOGRAM], buckets.data, buckets.size, err);
}

static qd_status append_manifest(const qd_context *context, const qd_calibrator_list *list, qd_buffer *out,
                                 qd_error *err)
{
    qd_value *root = QD_TRY_NEW(qd_value_new_root(context->arena, err));
    qd_value *entries = qd_put_array(root, "manifest");
    for (size_t i = 0; i < list->count; i++)
        put_entry(qd_put_object(entries, NULL), &list->items[i]);
    QD_TRY(qd_value_check(root, err));
    QD_TRY(qd_json_append_value(out, context->kernels, entries, err));
    return qd_json_append_raw(out, "\n", err);
}

qd_status qd_put_state_file(const qd_context *context, qd_value *file, const qd_calibrator_list *list, qd_error *err)
{
    if (list->count > QD_MAX_TENSORS)
        return qd_fail(err, QD_CONFLICT, "include",
                       "a state file holds %d calibrators, and these are %zu; export them in parts", QD_MAX_TENSORS,
                       list->count);
    qd_buffer parts[QD_STATE_PARTS];
    for (size_t part = 0; part < QD_STATE_PARTS; part++)
        parts[part] = (qd_buffer){.arena = context->arena};
    for (size_t i = 0; i < list->count; i++)
        QD_TRY(append_arrays(parts, &list->items[i], err));
    QD_TRY(append_manifest(context, list, &parts[QD_STATE_MANIFEST], err));

    qd_put_text(file, QD_STATE_MARK, QD_STATE_VERSION);
    for (qd_state_part part = 0; part < QD_STATE_PARTS; part++) {
        const qd_element element = qd_state_part_element(part);
        const qd_shape shape = qd_vector_shape(parts[part].size / qd_element_size(element));
        if (parts[part].size > 0)
            qd_put_tensor(file, qd_state_part_names[part], &(qd_tensor){element, shape, parts[part].data});
    }
    return QD_OK;
}
