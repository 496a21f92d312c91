/* Writes calibrators as a state file. */
#include "api/calibration/state_file.h"
#include "api/call/byte_ranges.h"
#include "api/formats/text/text.h"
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
    if (qd_keeps_moments(&stored->settings))
        qd_put_int(entry, "inputs", (int64_t)summary->inputs);
    if (qd_keeps_sums(&stored->settings))
        qd_put_bool(entry, "sums", true);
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
    if (summary->sums)
        QD_TRY(qd_buffer_append(&parts[QD_STATE_SUMS], summary->sums,
                                qd_summary_groups(summary) * sizeof *summary->sums, err));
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

/* A file with moments is sent as it is read from the store: the header, the moments, and then the parts. */
typedef struct file_stream {
    qd_bytes ready; /* These bytes are the next to be sent. */
    qd_moments_reader reader;
    const qd_calibrator_record *next, *end;
    const qd_buffer *next_part;
} file_stream;

static qd_status make_more(file_stream *stream, qd_error *err)
{
    qd_moments_reader *reader = &stream->reader;
    if (reader->end_row < reader->moments.inputs) {
        QD_TRY(qd_moments_read_chunk(reader, err));
        stream->ready = (qd_bytes){(const uint8_t *)reader->numbers, reader->count * sizeof(float)};
    } else if (stream->next < stream->end) {
        const qd_calibrator_record *record = stream->next++;
        const qd_stored_moments moments = {record->blob != 0 ? record->stored.summary.inputs : 0, record->blob};
        *reader = (qd_moments_reader){reader->call, moments, .numbers = reader->numbers};
    } else {
        stream->ready = qd_buffer_bytes(stream->next_part++);
    }
    return QD_OK;
}

static qd_status read_stream(void *state, uint8_t *out, size_t capacity, size_t *written, qd_error *err)
{
    file_stream *stream = state;
    while (stream->ready.size == 0)
        QD_TRY(make_more(stream, err));
    *written = qd_min_size(capacity, stream->ready.size);
    memcpy(out, stream->ready.data, *written);
    stream->ready = qd_bytes_after(stream->ready, *written);
    return QD_OK;
}

static qd_status skip_stream(void *state, uint64_t count, qd_error *err)
{
    file_stream *stream = state;
    while (count >= stream->ready.size) {
        count -= stream->ready.size;
        stream->ready.size = 0;
        count -= sizeof(float) * qd_moments_skip_chunks(&stream->reader, count / sizeof(float));
        QD_TRY(make_more(stream, err));
    }
    stream->ready = qd_bytes_after(stream->ready, count);
    return QD_OK;
}

static qd_digest digest_sources(qd_bytes header, const qd_calibrator_list *list, const qd_buffer *parts)
{
    qd_digest digest = {0};
    qd_digest_add(&digest, header.data, header.size);
    for (size_t i = 0; i < list->count; i++)
        qd_digest_add(&digest, &list->items[i].blob, sizeof list->items[i].blob);
    for (size_t part = 0; part < QD_STATE_PARTS; part++)
        qd_digest_add(&digest, parts[part].data, parts[part].size);
    return digest;
}

static qd_status stream_file(qd_call *call, const qd_calibrator_list *list, const qd_buffer *parts, qd_error *err)
{
    qd_arena *arena = call->context.arena;
    file_stream *stream = QD_TRY_NEW(qd_arena_alloc(arena, 1, sizeof *stream, err));
    *stream = (file_stream){.reader.call = call, .next = list->items, .end = list->items + list->count};
    stream->reader.numbers = QD_TRY_NEW(qd_arena_alloc(arena, 1, QD_CHUNK_BYTES, err));
    stream->next_part = QD_TRY_NEW(qd_arena_copy(arena, parts, QD_STATE_PARTS, sizeof *parts, err));
    QD_TRY(qd_value_check(call->reply, err));
    QD_TRY(qd_write_safetensors_header(&call->context, call->reply, &stream->ready, err));
    uint64_t size = stream->ready.size;
    for (const qd_value *member = call->reply->as.children.first; member; member = member->next)
        size += member->kind == QD_VALUE_TENSOR ? qd_tensor_size(member->as.tensor) : 0;
    qd_call_stream(call, "application/x-safetensors",
                   (qd_stream){size, read_stream, stream, skip_stream, digest_sources(stream->ready, list, parts)});
    return QD_OK;
}

/* Adds the oldest version that holds all of the calibrators. */
static qd_status put_version(qd_call *call, const qd_calibrator_list *list, qd_error *err)
{
    size_t version = 1;
    for (size_t i = 0; i < list->count; i++)
        version = qd_max_size(version, qd_calibrator_version(&list->items[i].stored.settings));
    const char *text = QD_TRY_NEW(qd_arena_format(call->context.arena, err, "%zu", version));
    qd_put_text(call->reply, QD_STATE_MARK, text);
    return QD_OK;
}

/* Adds the tensors of moments, without their data. */
static qd_status put_moments(qd_call *call, const qd_calibrator_list *list, bool *has_moments, qd_error *err)
{
    *has_moments = false;
    for (size_t i = 0; i < list->count; i++) {
        const qd_calibrator_record *record = &list->items[i];
        *has_moments |= qd_keeps_moments(&record->stored.settings);
        if (record->blob == 0)
            continue;
        const char *name = QD_TRY_NEW(qd_arena_format(call->context.arena, err, QD_STATE_MOMENTS "%zu", i));
        const qd_shape shape = qd_vector_shape(qd_triangle_count(record->stored.summary.inputs));
        qd_put_tensor(call->reply, name, &(qd_tensor){QD_F32, shape, NULL});
    }
    return QD_OK;
}

qd_status qd_send_state_file(qd_call *call, const qd_calibrator_list *list, qd_error *err)
{
    const qd_context *context = &call->context;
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

    bool has_moments = false;
    QD_TRY(put_moments(call, list, &has_moments, err));
    QD_TRY(put_version(call, list, err));
    for (qd_state_part part = 0; part < QD_STATE_PARTS; part++) {
        const qd_element element = qd_state_part_element(part);
        const qd_shape shape = qd_vector_shape(parts[part].size / qd_element_size(element));
        if (parts[part].size > 0)
            qd_put_tensor(call->reply, qd_state_part_names[part], &(qd_tensor){element, shape, parts[part].data});
    }
    return has_moments ? stream_file(call, list, parts, err) : qd_call_encode_as(call, QD_REPLY_SAFETENSORS, err);
}
