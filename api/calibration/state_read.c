/* Reads a state file, and checks that its numbers agree with each other. */
#include <inttypes.h>
#include <math.h>

#include "api/calibration/state_file.h"
#include "api/formats/json/json_read.h"
#include "api/formats/text/text.h"
#include "api/params/bind.h"

typedef struct entry_args {
    qd_text_arg name;
    qd_int_arg batches;
    qd_int_arg rank;
    qd_ints_arg channels;
    qd_int_arg count;
    qd_int_arg skipped;
    qd_bool_arg amaxs;
    qd_int_arg buckets;
    qd_int_arg zeros;
    qd_int_arg inputs;
    qd_bool_arg sums;
} entry_args;

static const qd_field entry_fields[] = {
    {QD_FIELD(entry_args, name, NAME), .required = true},
    {.name = "settings", .type = QD_FIELD_IGNORED}, /* read_settings reads this object. */
    {QD_FIELD(entry_args, batches, INT), .max = QD_MAX_COUNT},
    {QD_FIELD(entry_args, rank, INT), .max = QD_MAX_RANK},
    {QD_FIELD(entry_args, channels, INTS), .min = 1, .max = QD_MAX_CHANNELS},
    {QD_FIELD(entry_args, count, INT), .max = QD_MAX_COUNT},
    {QD_FIELD(entry_args, skipped, INT), .max = QD_MAX_COUNT},
    {QD_FIELD(entry_args, amaxs, BOOL)},
    {QD_FIELD(entry_args, buckets, INT), .max = QD_BUCKETS},
    {QD_FIELD(entry_args, zeros, INT), .max = QD_MAX_COUNT},
    {QD_FIELD(entry_args, inputs, INT), .max = QD_MAX_INPUTS},
    {QD_FIELD(entry_args, sums, BOOL)},
    {0},
};

typedef struct state_reader {
    const qd_context *context;
    qd_bytes parts[QD_STATE_PARTS]; /* The bytes of each of the file's tensors that no entry has taken yet. */
    size_t channels;
} state_reader;

/* Takes the part's next `rows * groups` numbers, as a copy in which -0 has become +0. */
static qd_status take_floats(state_reader *reader, qd_state_part part, uint64_t rows, size_t groups, const float **out,
                             qd_error *err)
{
    qd_bytes *rest = &reader->parts[part];
    if (rows > rest->size / sizeof(float) / groups)
        return qd_fail(err, QD_INVALID, qd_state_part_names[part],
                       "is too short for the manifest; write a number for every group of every calibrator");
    const size_t count = (size_t)rows * groups;
    float *values = qd_arena_copy(reader->context->arena, rest->data, count, sizeof *values, err);
    for (size_t i = 0; values && i < count; i++)
        values[i] += 0.0F;
    *rest = qd_bytes_after(*rest, count * sizeof *values);
    *out = values;
    return values ? QD_OK : qd_failure(err);
}

static qd_status read_channels(state_reader *reader, const entry_args *entry, const qd_scheme *scheme,
                               qd_summary *summary, qd_error *err)
{
    qd_shape batch = {.rank = summary->rank}, kept;
    for (size_t i = 0; i < batch.rank; i++)
        batch.dims[i] = 1;
    QD_TRY(qd_scheme_scale_shape(scheme, &batch, &kept, err));
    if (entry->channels.count != kept.rank)
        return qd_fail(err, QD_INVALID, "channels", "has %zu lengths, but axis keeps %zu dimensions; give one for each",
                       entry->channels.count, kept.rank);
    for (size_t i = 0; i < kept.rank; i++)
        kept.dims[i] = (size_t)entry->channels.values[i];
    QD_TRY(qd_shape_check(&kept, "channels", err));
    summary->channels = kept;
    return qd_count_channels(&kept, &reader->channels, err);
}

static bool is_possible_group(const qd_summary *summary, size_t group)
{
    const float min = summary->min[group], max = summary->max[group];
    const float peak = summary->peak ? summary->peak[group] : 0;
    if (min == INFINITY && max == -INFINITY)
        return peak == 0;
    return isfinite(min) && isfinite(max) && (summary->peak ? isfinite(peak) && peak >= 0 : min <= max);
}

static qd_status check_extremes(const qd_summary *summary, qd_error *err)
{
    const size_t groups = qd_summary_groups(summary);
    uint64_t fewest = 0;
    for (size_t group = 0; group < groups; group++) {
        if (!is_possible_group(summary, group))
            return qd_fail(err, QD_INVALID, "min",
                           "group %zu has min %g and max %g%s; write finite numbers in order, or +inf and -inf for a "
                           "group with no values",
                           group, (double)summary->min[group], (double)summary->max[group],
                           summary->peak ? ", with its observed_amax" : "");
        if (qd_group_has_values(summary, group))
            fewest += summary->min[group] < summary->max[group] ? 2 : 1;
    }
    if (summary->count < fewest || (summary->count > 0 && fewest == 0))
        return qd_fail(err, QD_INVALID, "count",
                       "%" PRIu64 " values cannot have these min and max; count every finite value", summary->count);
    return QD_OK;
}

static qd_status check_amaxs(const qd_summary *summary, const float *amaxs, qd_error *err)
{
    const size_t groups = qd_summary_groups(summary);
    for (size_t group = 0; group < groups; group++) {
        const float observed = qd_observed_amax(summary, group);
        bool within = true, reached = false;
        for (size_t batch = 0; batch < summary->batches; batch++) {
            const float amax = amaxs[batch * groups + group];
            within &= amax >= 0 && amax <= observed;
            reached |= amax == observed;
        }
        if (!within || !reached)
            return qd_fail(err, QD_INVALID, "amaxs",
                           "those of group %zu do not fit its largest magnitude, %g; write each batch's own", group,
                           (double)observed);
    }
    return QD_OK;
}

static qd_status read_sums(state_reader *reader, size_t groups, qd_summary *summary, qd_error *err)
{
    qd_bytes *rest = &reader->parts[QD_STATE_SUMS];
    const size_t size = sizeof *summary->sums;
    if (groups > rest->size / size)
        return qd_fail(err, QD_INVALID, "sums", "is too short for the manifest; write %zu bytes for every group", size);
    if (summary->count % groups != 0)
        return qd_fail(err, QD_INVALID, "count", "%" PRIu64 " is no multiple of %zu groups; sum only whole rows",
                       summary->count, groups);
    summary->sums = QD_TRY_NEW(qd_arena_copy(reader->context->arena, rest->data, groups, size, err));
    *rest = qd_bytes_after(*rest, groups * size);
    for (size_t group = 0; group < groups; group++) {
        bool fits = memcmp(&summary->sums[group], &(qd_exact_sum){0}, size) == 0;
        if (summary->count > 0) {
            const float mean = qd_group_mean(summary, group);
            fits = mean >= summary->min[group] && mean <= summary->max[group];
        }
        if (!fits)
            return qd_fail(err, QD_INVALID, "sums",
                           "that of group %zu gives a mean outside its min and max; write it in units of 2^-150",
                           group);
    }
    return QD_OK;
}

static qd_status read_arrays(state_reader *reader, const entry_args *entry, qd_contribution *out, qd_error *err)
{
    qd_summary *summary = &out->summary;
    QD_TRY(read_channels(reader, entry, &out->reduced_with.scheme, summary, err));
    const size_t groups = qd_summary_groups(summary);
    QD_TRY(take_floats(reader, QD_STATE_MIN, 1, groups, &summary->min, err));
    QD_TRY(take_floats(reader, QD_STATE_MAX, 1, groups, &summary->max, err));
    if (out->asked->method.method.value == QD_CALIBRATE_MOVING_AVERAGE)
        QD_TRY(take_floats(reader, QD_STATE_OBSERVED_AMAX, 1, groups, &summary->peak, err));
    QD_TRY(check_extremes(summary, err));
    if (entry->amaxs.value) {
        QD_TRY(take_floats(reader, QD_STATE_AMAXS, summary->batches, groups, &out->amaxs, err));
        QD_TRY(check_amaxs(summary, out->amaxs, err));
    }
    if (entry->sums.value)
        QD_TRY(read_sums(reader, groups, summary, err));
    if (!entry->buckets.given)
        return QD_OK;
    if (summary->channels.rank > 0 || summary->peak)
        return qd_fail(err, QD_INVALID, "buckets", "there is no histogram per channel or of an average; leave it out");
    return qd_histogram_read(&reader->parts[QD_STATE_HISTOGRAM], summary->count, *summary->min, *summary->max,
                             &summary->histogram, err);
}

static qd_status read_summary(state_reader *reader, const entry_args *entry, qd_contribution *out, qd_error *err)
{
    /* Only `axis` is needed here, since it says how the data was reduced. The other settings may rely on the stored
     * calibrator's, so they are checked at the merge. */
    QD_TRY(
        qd_scheme_from_args(&(qd_scheme_args){.axis = out->asked->scheme.axis}, NULL, &out->reduced_with.scheme, err));
    out->reduced_with.method = entry->buckets.given ? QD_CALIBRATE_PERCENTILE : QD_CALIBRATE_MAX;
    out->summary = (qd_summary){
        .batches = (uint64_t)entry->batches.value,
        .count = (uint64_t)entry->count.value,
        .skipped = (uint64_t)entry->skipped.value,
        .rank = (size_t)entry->rank.value,
        .inputs = (size_t)entry->inputs.value,
        .histogram = {.zeros = (uint64_t)entry->zeros.value, .buckets = (size_t)entry->buckets.value},
    };
    if (entry->zeros.value > 0 && !entry->buckets.given)
        return qd_fail(err, QD_INVALID, "zeros", "belongs to a histogram; give buckets too, even if it is 0");
    if (entry->batches.value > 0)
        return read_arrays(reader, entry, out, err);
    if (entry->count.value || entry->skipped.value || entry->rank.value || entry->channels.count ||
        entry->buckets.value || entry->zeros.value || entry->inputs.value)
        return qd_fail(err, QD_INVALID, "batches", "is 0, yet the entry describes data; say how many batches made it");
    return QD_OK;
}

static qd_status bind_members(const qd_context *context, const qd_field *fields, const qd_entries *members, void *args,
                              qd_error *err)
{
    qd_binder binder = {.context = context};
    qd_binder_add(&binder, fields, args);
    QD_TRY(qd_bind_entries(&binder, members, err));
    return qd_bind_finish(&binder, err);
}

static qd_status read_settings(const qd_context *context, const qd_entries *members, qd_settings_args *out,
                               qd_error *err)
{
    const qd_entry *found = NULL;
    for (size_t i = 0; i < members->count; i++) {
        if (strcmp(members->items[i].name, "settings") != 0)
            continue;
        if (found)
            return qd_fail(err, QD_INVALID, "settings", "is given twice; give it once");
        found = &members->items[i];
    }
    qd_entries settings = {0};
    if (found && found->text.data[0] != 'n')
        QD_TRY(qd_json_read_members(context->arena, found->text, "settings", &settings, err));
    return bind_members(context, qd_settings_fields, &settings, out, err);
}

static qd_status bind_entry(const qd_context *context, qd_bytes text, qd_entries *members, entry_args *out,
                            qd_error *err)
{
    *out = (entry_args){0};
    QD_TRY(qd_json_read_members(context->arena, text, "manifest", members, err));
    return bind_members(context, entry_fields, members, out, err);
}

static qd_status read_entry(state_reader *reader, qd_bytes text, qd_contribution *out, qd_error *err)
{
    const qd_context *context = reader->context;
    qd_settings_args *asked = QD_TRY_NEW(qd_arena_zeroed(context->arena, 1, sizeof *asked, err));
    qd_entries members;
    entry_args entry;
    QD_TRY(bind_entry(context, text, &members, &entry, err));
    *out = (qd_contribution){.name = entry.name.value, .asked = asked};

    qd_status status = read_settings(context, &members, asked, err);
    if (status == QD_OK)
        status = read_summary(reader, &entry, out, err);
    return qd_about_calibrator(out->name, status, err);
}

static qd_status read_manifest(state_reader *reader, qd_entries *out, qd_error *err)
{
    const qd_bytes text = reader->parts[QD_STATE_MANIFEST];
    reader->parts[QD_STATE_MANIFEST].size = 0;
    *out = (qd_entries){0};
    if (text.size > 0)
        QD_TRY(qd_json_read_items(reader->context->arena, text, "manifest", out, err));
    if (out->count == 0)
        return qd_fail(err, QD_INVALID, "manifest", "is missing or empty; list at least one calibrator");
    if (out->count > QD_MAX_TENSORS)
        return qd_fail(err, QD_TOO_LARGE, "manifest", "lists %zu calibrators; send at most %d at a time", out->count,
                       QD_MAX_TENSORS);
    return QD_OK;
}

/* Gives the entry at `index` its moments. The file must have moments for an entry whose `inputs` and `count` are both
 * above 0, and for no other. */
static qd_status attach_moments(const qd_state_upload *file, size_t index, qd_contribution *entry, qd_error *err)
{
    const qd_summary *summary = &entry->summary;
    if (index < file->moments_count)
        entry->moments = file->moments[index];
    if (summary->inputs > 0 && summary->count % summary->inputs != 0)
        return qd_fail(err, QD_INVALID, "count", "%" PRIu64 " is no multiple of %zu inputs; give rows times inputs",
                       summary->count, summary->inputs);
    const size_t expected = summary->count > 0 ? summary->inputs : 0;
    if (entry->moments.inputs != expected)
        return qd_fail(err, QD_INVALID, "inputs",
                       "the entry calls for %zu numbers in " QD_STATE_MOMENTS
                       "%zu, and the file has %zu; write the lower "
                       "triangle for an entry with inputs and a count, and for no other",
                       qd_triangle_count(expected), index, qd_triangle_count(entry->moments.inputs));
    return QD_OK;
}

qd_status qd_read_state_file(const qd_call *call, const qd_state_upload *file, qd_contribution **out, size_t *count,
                             qd_error *err)
{
    const qd_context *context = &call->context;
    state_reader reader = {.context = context};
    for (qd_state_part part = 0; part < QD_STATE_PARTS; part++)
        reader.parts[part] = qd_buffer_bytes(&file->parts[part]);
    qd_entries manifest;
    QD_TRY(read_manifest(&reader, &manifest, err));
    *count = manifest.count;
    *out = qd_arena_alloc(context->arena, *count, sizeof **out, err);
    if (!*out)
        return qd_failure(err);
    if (file->moments_count > *count)
        return qd_fail(err, QD_INVALID, "body",
                       "holds " QD_STATE_MOMENTS "%zu, and the manifest has %zu entries; number them from 0",
                       file->moments_count - 1, *count);
    for (size_t i = 0; i < *count; i++) {
        qd_contribution *entry = &(*out)[i];
        QD_TRY(read_entry(&reader, manifest.items[i].text, entry, err));
        QD_TRY(qd_about_calibrator(entry->name, attach_moments(file, i, entry, err), err));
    }
    for (qd_state_part part = 0; part < QD_STATE_PARTS; part++)
        if (reader.parts[part].size > 0)
            return qd_fail(err, QD_INVALID, qd_state_part_names[part],
                           "is too long for the manifest, by %zu bytes; write only what its entries describe",
                           reader.parts[part].size);
    const char *repeated;
    QD_TRY(qd_find_repeated_name(context->arena, *out, *count, sizeof **out, &repeated, err));
    if (repeated)
        return qd_fail(err, QD_INVALID, "manifest", "names '%s' twice; give each calibrator one entry", repeated);
    return QD_OK;
}

qd_status qd_read_state_names(const qd_call *call, const qd_state_upload *file, const char ***out, size_t *count,
                              qd_error *err)
{
    const qd_context *context = &call->context;
    state_reader reader = {.context = context};
    reader.parts[QD_STATE_MANIFEST] = qd_buffer_bytes(&file->parts[QD_STATE_MANIFEST]);
    qd_entries manifest;
    QD_TRY(read_manifest(&reader, &manifest, err));
    *count = manifest.count;
    *out = QD_TRY_NEW(qd_arena_alloc(context->arena, *count, sizeof **out, err));
    for (size_t i = 0; i < *count; i++) {
        qd_entries members;
        entry_args entry;
        QD_TRY(bind_entry(context, manifest.items[i].text, &members, &entry, err));
        (*out)[i] = entry.name.value;
    }
    return QD_OK;
}
