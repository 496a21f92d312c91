/* The routes that feed calibrators: /calibrate takes batches and reduces them as they arrive, and /merge takes
 * summaries that were made elsewhere. */
#include "api/calibration/describe.h"
#include "api/calibration/state_file.h"
#include "api/calibration/update.h"
#include "api/moments/batch.h"
#include "api/routes/routes.h"
#include "core/calibrate/reducer.h"

typedef struct calibrate_args {
    qd_text_arg session;
    qd_text_arg name;
    qd_tensor_arg input;
    qd_tensors_arg tensors;
    qd_settings_args settings;
} calibrate_args;

static const qd_field calibrate_fields[] = {
    {QD_FIELD(calibrate_args, session, SESSION),
     .help = "The session, which is made if need be. If absent, a new one, which expires a day after its last use."},
    {QD_FIELD(calibrate_args, name, NAME), .fallback = "input", .help = "The calibrator that a lone tensor is for."},
    {QD_FIELD(calibrate_args, input, TENSOR), .main = true, .help = "One batch."},
    {QD_FIELD(calibrate_args, tensors, NAMED), .help = "A batch for each of many calibrators, by name."},
    {QD_FIELD(calibrate_args, settings, GROUP), .fields = qd_settings_fields},
    {0},
};

/* The batches of one call. The sink fills this struct as they arrive, and the handler commits it. */
typedef struct arrivals {
    qd_call *call;
    const calibrate_args *args;
    qd_tensors_arg tensors;
    qd_contribution *batches;
    qd_reducer reducer;
    qd_moments_batches moments;
    size_t current; /* The index of the tensor that `reducer` is working on. */
    qd_buffer kept; /* The elements of a batch that is_small, which skips `reducer`. Else `kept.data` is NULL. */
    /* A conflict with the stored settings. The handler reports it, since only the whole body shows whether the call is
     * a retry that must get its first reply instead. */
    qd_error refusal;
} arrivals;

static const char *field_of(const arrivals *in, size_t tensor)
{
    return in->tensors.items[tensor].name ? in->tensors.items[tensor].name : "input";
}

static const char *name_of(const arrivals *in, size_t tensor)
{
    const char *own_name = in->tensors.items[tensor].name;
    return own_name && !in->args->name.given ? own_name : in->args->name.value;
}

/* A call's only batch, if it is small, is kept in memory. It can then be reduced again if the stored calibrator turns
 * out to have other settings, so those need not be read first. An empty batch does not count as small, because it may
 * have a million channels. */
static bool is_small(const qd_tensors_arg *tensors)
{
    enum { MOST_ELEMENTS = 256 };
    const size_t count = qd_tensor_count(&tensors->items[0].tensor);
    return tensors->count == 1 && count > 0 && count <= MOST_ELEMENTS;
}

/* Decides how each tensor is to be reduced. */
static qd_status plan_batches(const arrivals *in, qd_error *err)
{
    const calibrate_args *args = in->args;
    const size_t count = in->tensors.count;
    qd_calibrator_record *records = QD_TRY_NEW(qd_arena_zeroed(in->call->context.arena, count, sizeof *records, err));
    for (size_t i = 0; i < count; i++)
        records[i].name = name_of(in, i);
    /* A request that names no session has no calibrators yet, and costs no read. */
    if (args->session.given)
        QD_TRY(qd_read_named_calibrators(in->call, args->session.value, QD_READ_SETTINGS, records, count, err));
    size_t channels = 0, moments = 0;
    for (size_t i = 0; i < in->tensors.count; i++) {
        const char *name = name_of(in, i);
        const qd_status status = qd_plan_batch(name, &args->settings, qd_calibrator_if_found(&records[i]),
                                               &in->tensors.items[i].tensor.shape, &channels, &in->batches[i], err);
        QD_TRY(qd_about_calibrator(name, status, err));
        QD_TRY(qd_count_moments(in->batches[i].moments.inputs, &moments, err));
    }
    return QD_OK;
}

static bool sums_moments(const arrivals *in)
{
    return in->batches[in->current].moments.inputs > 0 && qd_tensor_count(&in->tensors.items[in->current].tensor) > 0;
}

static qd_status begin_current(arrivals *in, qd_error *err)
{
    const qd_shape *shape = &in->tensors.items[in->current].tensor.shape;
    QD_TRY(
        qd_reducer_begin(&in->reducer, &in->batches[in->current].reduced_with, shape, field_of(in, in->current), err));
    const qd_status status = sums_moments(in) ? qd_moments_batch_begin(&in->moments, shape, err) : QD_OK;
    return qd_about_calibrator(in->batches[in->current].name, status, err);
}

static qd_status end_current(arrivals *in, qd_error *err)
{
    qd_contribution *batch = &in->batches[in->current];
    QD_TRY(qd_reducer_end(&in->reducer, &batch->summary, err));
    const qd_status status = sums_moments(in) ? qd_moments_batch_end(&in->moments, &batch->moments, err) : QD_OK;
    return qd_about_calibrator(batch->name, status, err);
}

/* Finishes the summary of each tensor before number `tensor`. Empty tensors, for which no elements arrive, get their
 * summaries here too. */
static qd_status advance_to(arrivals *in, size_t tensor, qd_error *err)
{
    while (in->current < tensor) {
        QD_TRY(end_current(in, err));
        if (++in->current < in->tensors.count)
            QD_TRY(begin_current(in, err));
    }
    return QD_OK;
}

static qd_status begin_batches(qd_call *call, const void *untyped, const qd_tensors_arg *tensors, qd_error *err)
{
    const calibrate_args *args = untyped;
    if (qd_find_metadata(&call->body.entries, QD_STATE_MARK))
        return qd_fail(err, QD_INVALID, "body", "is a state file, not a batch; send it to /sessions/{id}/merge");
    if (tensors->count == 0)
        return qd_fail(err, QD_INVALID, "tensors", "is empty; send at least one tensor");
    if (args->name.given && tensors->count > 1)
        return qd_fail(err, QD_INVALID, "name", "is for a lone tensor, and these %zu have their own; leave it out",
                       tensors->count);

    qd_contribution *batches = QD_TRY_NEW(qd_arena_alloc(call->context.arena, tensors->count, sizeof *batches, err));
    arrivals *in = QD_TRY_NEW(qd_arena_alloc(call->context.arena, 1, sizeof *in, err));
    *in = (arrivals){.call = call,
                     .args = args,
                     .tensors = *tensors,
                     .batches = batches,
                     .reducer = {.context = &call->context},
                     .moments = {.call = call, .takes_work_slots = true}};
    call->state = in;
    if (is_small(tensors)) {
        batches[0] = (qd_contribution){.name = name_of(in, 0), .asked = &args->settings};
        in->kept.arena = call->context.arena;
        return qd_buffer_reserve(&in->kept, qd_tensor_size(&tensors->items[0].tensor), err);
    }

    const qd_status status = plan_batches(in, err);
    if (status == QD_CONFLICT) {
        in->refusal = *err;
        return QD_OK;
    }
    QD_TRY(status);
    return begin_current(in, err);
}

static qd_status take_elements(qd_call *call, size_t tensor, const void *elements, size_t count, qd_error *err)
{
    arrivals *in = call->state;
    if (in->refusal.status != QD_OK)
        return QD_OK;
    const qd_element element = in->tensors.items[tensor].tensor.element;
    if (in->kept.data)
        return qd_buffer_append(&in->kept, elements, count * qd_element_size(element), err);
    QD_TRY(advance_to(in, tensor, err));
    QD_TRY(qd_reducer_add(&in->reducer, element, elements, count, err));
    return sums_moments(in) ? qd_moments_batch_add(&in->moments, (qd_piece){element, elements, 0, count}, err) : QD_OK;
}

static const qd_route_sink calibrate_sink = {.begin = begin_batches, .elements = take_elements};

static qd_status handle_calibrate(qd_call *call, const void *untyped, qd_error *err)
{
    const calibrate_args *args = untyped;
    arrivals *in = call->state;
    const char *session = args->session.value;
    if (in->refusal.status != QD_OK) {
        *err = in->refusal;
        return qd_call_refuse_unless_retried(call, session, err);
    }
    if (!in->kept.data)
        QD_TRY(advance_to(in, in->tensors.count, err));
    if (!args->session.given)
        QD_TRY(qd_call_new_session_id(call, &session, err));
    const qd_tensor *first = &in->tensors.items[0].tensor;
    const qd_update update = {
        .session = session,
        .ttl_seconds = args->session.given ? 0 : QD_UNNAMED_SESSION_TTL,
        .items = in->batches,
        .count = in->tensors.count,
        .batch = in->kept.data ? &(qd_tensor){first->element, first->shape, in->kept.data} : NULL,
        .field = field_of(in, 0),
    };
    return qd_update_calibrators(call, &update, err);
}

typedef struct recollection {
    qd_arena *arena;
    const char *session;
    const char *const *names;
    size_t count;
    qd_value *calibrators; /* The reply's member of that name. */
} recollection;

static qd_status recall_slice(qd_txn *txn, qd_arena *scratch, qd_calibrator_record *records, size_t first, size_t count,
                              void *state, qd_error *err)
{
    (void)txn, (void)scratch;
    const recollection *wanted = state;
    for (size_t i = 0; i < count; i++)
        QD_TRY(qd_put_progress(wanted->arena, qd_put_object(wanted->calibrators, wanted->names[first + i]),
                               &records[i].stored.summary, err));
    return QD_OK;
}

static qd_status recall_slices(qd_txn *txn, void *state, qd_error *err)
{
    const recollection *wanted = state;
    return qd_for_each_slice(txn, wanted->arena, wanted->session, wanted->names, wanted->count, recall_slice, state,
                             err);
}

/* Makes the reply of /calibrate and /merge from the store. A calibrator that has been deleted is shown as empty. */
static qd_status recall_progress(qd_call *call, const char *session, const char *const *names, size_t count,
                                 qd_error *err)
{
    qd_put_text(call->reply, "session", session);
    recollection wanted = {call->context.arena, session, names, count, qd_put_object(call->reply, "calibrators")};
    return qd_store_read(call->service->store, recall_slices, &wanted, err);
}

static qd_status recall_calibrate(qd_call *call, const void *args, const char *session, qd_error *err)
{
    (void)args;
    const arrivals *in = call->state;
    const char **names = QD_TRY_NEW(qd_arena_alloc(call->context.arena, in->tensors.count, sizeof *names, err));
    for (size_t i = 0; i < in->tensors.count; i++)
        names[i] = name_of(in, i);
    return recall_progress(call, session, names, in->tensors.count, err);
}

static const qd_field merge_fields[] = {
    {QD_FIELD(calibrate_args, session, SESSION), .required = true, .help = "The session, which is made if need be."},
    {0},
};

static qd_status merge(qd_call *call, const char *session, qd_error *err)
{
    qd_update update = {.session = session};
    QD_TRY(qd_read_state_file(call, call->state, &update.items, &update.count, err));
    return qd_update_calibrators(call, &update, err);
}

static qd_status handle_merge(qd_call *call, const void *untyped, qd_error *err)
{
    const calibrate_args *args = untyped;
    const qd_state_upload *file = call->state;
    if (file->buffered_bytes < QD_MUCH_WORK_FROM_BYTES)
        return merge(call, args->session.value, err);
    QD_TRY(qd_call_begin_work(call, err));
    const qd_status status = merge(call, args->session.value, err);
    qd_call_end_work(call);
    return status;
}

static qd_status recall_merge(qd_call *call, const void *args, const char *session, qd_error *err)
{
    (void)args;
    const char **names = NULL;
    size_t count = 0;
    QD_TRY(qd_read_state_names(call, call->state, &names, &count, err));
    return recall_progress(call, session, names, count, err);
}

const qd_route qd_calibrate_routes[] = {
    {
        .methods = QD_POST | QD_PUT,
        .path = "/calibrate",
        .access = QD_WRITES_SESSION,
        .summary = "Feed a batch to one calibrator, or one each to many: all or nothing.",
        .fields = calibrate_fields,
        .args_size = sizeof(calibrate_args),
        .sink = &calibrate_sink,
        .handle = handle_calibrate,
        .recall = recall_calibrate,
    },
    {
        .methods = QD_POST | QD_PUT,
        .path = "/sessions/{session}/merge",
        .access = QD_WRITES_SESSION,
        .summary = "Merge a state file, exactly as if its batches had been sent.",
        .flags = QD_ROUTE_READS_FILE,
        .fields = merge_fields,
        .args_size = sizeof(calibrate_args),
        .sink = &qd_state_sink,
        .handle = handle_merge,
        .recall = recall_merge,
    },
    {0},
};
