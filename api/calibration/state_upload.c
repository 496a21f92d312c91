/* Takes a state file's tensors as they arrive: moments go to blobs, and the rest is kept in memory. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "api/calibration/state_file.h"

/* Where one of the file's tensors goes. */
typedef struct destination {
    qd_state_part part; /* QD_STATE_PARTS for moments. */
    size_t entry;
} destination;

typedef struct arrival {
    qd_state_upload file; /* First, since the handler knows the call's state by this type. */
    destination *destinations;
    qd_blob_writer *blobs;
    qd_moments_writer *writer;
    size_t written_tensor; /* The tensor that `writer` is for. */
} arrival;

static qd_status check_version(const qd_body *body, qd_error *err)
{
    const char *version = qd_find_metadata(&body->entries, QD_STATE_MARK);
    if (!version)
        return qd_fail(err, QD_INVALID, "body",
                       "is not a state file, which is safetensors with " QD_STATE_MARK
                       " in its metadata; get one from export?to=state, and send tensors to /calibrate");
    if (strcmp(version, "1") != 0 && strcmp(version, "2") != 0 && strcmp(version, "3") != 0)
        return qd_fail(
            err, QD_INVALID, QD_STATE_MARK,
            "version '%.20s' is unknown, and this quantd reads version 1, version 2 and version 3; upgrade it",
            version);
    return QD_OK;
}

static qd_status find_destination(const char *name, destination *out, qd_error *err)
{
    *out = (destination){0};
    while (out->part < QD_STATE_PARTS && strcmp(name, qd_state_part_names[out->part]) != 0)
        out->part++;
    if (out->part < QD_STATE_PARTS)
        return QD_OK;
    /* Printing the parsed number and comparing the names refuses other spellings, such as "moments.01". */
    char spelling[sizeof QD_STATE_MOMENTS + 20];
    const char *dot = strchr(name, '.');
    out->entry = dot ? strtoul(dot + 1, NULL, 10) : 0;
    snprintf(spelling, sizeof spelling, QD_STATE_MOMENTS "%zu", out->entry);
    if (strcmp(name, spelling) == 0 && out->entry < QD_MAX_TENSORS)
        return QD_OK;
    return qd_fail(
        err, QD_INVALID, "body",
        "holds a tensor '%.100s'; a state file has only manifest, min, max, observed_amax, amaxs, histogram, sums "
        "and " QD_STATE_MOMENTS "N",
        name);
}

static qd_status plan_tensor(const qd_entry *entry, destination *to, qd_state_upload *file, qd_error *err)
{
    QD_TRY(find_destination(entry->name, to, err));
    const qd_tensor *tensor = &entry->tensor;
    const qd_element element = to->part < QD_STATE_PARTS ? qd_state_part_element(to->part) : QD_F32;
    if (tensor->element != element || tensor->shape.rank != 1)
        return qd_fail(err, QD_INVALID, entry->name, "is %s of shape %s; write it as a %s vector%s",
                       qd_element_name(tensor->element), qd_shape_text(&tensor->shape).text, qd_element_name(element),
                       to->part < QD_STATE_PARTS ? "" : " of the lower triangle, which makes it symmetric");
    if (to->part < QD_STATE_PARTS)
        file->buffered_bytes += qd_tensor_size(tensor);
    else
        file->moments_count = qd_max_size(file->moments_count, to->entry + 1);
    return QD_OK;
}

static qd_status read_inputs(const qd_entry *entry, size_t *call_total, size_t *out, qd_error *err)
{
    const size_t count = qd_tensor_count(&entry->tensor);
    *out = (size_t)sqrt(2 * (double)count);
    if (*out > QD_MAX_INPUTS)
        return qd_fail(err, QD_TOO_LARGE, entry->name, "is for %zu inputs, and moments take up to %d", *out,
                       QD_MAX_INPUTS);
    if (qd_triangle_count(*out) != count)
        return qd_fail(err, QD_INVALID, entry->name,
                       "has %zu numbers; write the lower triangle, which for n inputs has n (n + 1) / 2", count);
    return qd_count_moments(*out, call_total, err);
}

static qd_status begin(qd_call *call, const void *args, const qd_tensors_arg *tensors, qd_error *err)
{
    (void)args;
    QD_TRY(check_version(&call->body, err));
    qd_arena *arena = call->context.arena;
    arrival *in = call->state = QD_TRY_NEW(qd_arena_zeroed(arena, 1, sizeof *in, err));
    in->destinations = QD_TRY_NEW(qd_arena_alloc(arena, tensors->count, sizeof *in->destinations, err));
    qd_state_upload *file = &in->file;
    for (size_t i = 0; i < tensors->count; i++)
        QD_TRY(plan_tensor(&tensors->items[i], &in->destinations[i], file, err));
    if (file->buffered_bytes > call->service->limits.max_body)
        return qd_fail(err, QD_TOO_LARGE, "body",
                       "is larger than the limit of %zu bytes, moments apart; send less at a time, or raise --max-body",
                       call->service->limits.max_body);

    file->moments = QD_TRY_NEW(qd_arena_zeroed(arena, file->moments_count, sizeof *file->moments, err));
    size_t total = 0;
    for (size_t i = 0; i < tensors->count; i++)
        if (in->destinations[i].part == QD_STATE_PARTS)
            QD_TRY(read_inputs(&tensors->items[i], &total, &file->moments[in->destinations[i].entry].inputs, err));
    for (qd_state_part part = 0; part < QD_STATE_PARTS; part++)
        file->parts[part].arena = arena;
    return total > 0 ? qd_blob_writer_new(arena, call->service->store, &in->blobs, err) : QD_OK;
}

/* Keeps the elements unless they are moments. */
static qd_status take_part(qd_call *call, size_t tensor, const void *elements, size_t count, qd_error *err)
{
    arrival *in = call->state;
    const qd_state_part part = in->destinations[tensor].part;
    if (part == QD_STATE_PARTS)
        return QD_OK;
    return qd_buffer_append(&in->file.parts[part], elements, count * qd_element_size(qd_state_part_element(part)), err);
}

static qd_status take_elements(qd_call *call, size_t tensor, const void *elements, size_t count, qd_error *err)
{
    arrival *in = call->state;
    const destination to = in->destinations[tensor];
    if (to.part < QD_STATE_PARTS)
        return take_part(call, tensor, elements, count, err);
    if (!in->writer || in->written_tensor != tensor)
        QD_TRY(qd_moments_writer_new(call->context.arena, call->context.kernels, in->blobs, &in->file.moments[to.entry],
                                     &in->writer, err));
    in->written_tensor = tensor;
    const qd_status status = qd_moments_write(in->writer, elements, count, err);
    if (status != QD_OK)
        qd_prefix_error(err, "entry %zu", to.entry);
    return status;
}

const qd_route_sink qd_state_sink = {begin, take_elements, .elements_once_full = take_part};
