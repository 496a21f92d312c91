#include "api/weights/solving.h"

#include <string.h>

#include "api/calibration/calibrator_record.h"
#include "api/call/long_calls.h"
#include "api/moments/blob.h"
#include "api/weights/cache.h"
#include "core/schemes/extremes.h"

typedef struct held_weight {
    qd_buffer elements;
    qd_solution solution; /* For gptq. */
} held_weight;

struct qd_solving {
    qd_call *call;
    qd_solving_request request;
    qd_calibrator_record calibrator;
    qd_weight_moments found; /* What is the same for all the weights. */
    bool has_data;           /* Whether any input was ever other than 0. */
    held_weight *held;
    qd_moments_reader reader;
    qd_moments_source source;
    qd_solver_room *room;
    float *restored; /* For max and mse: room for the largest weight, dequantized. */
    qd_long_call running;
};

static qd_status open_calibrator(qd_solving *solving, qd_error *err)
{
    qd_arena *arena = solving->call->context.arena;
    qd_calibrator_record *record = &solving->calibrator;
    qd_lease *lease;
    QD_TRY(qd_lease_in_arena(arena, solving->call->service->store, &lease, err));
    QD_TRY(qd_lease_calibrator(lease, arena, solving->request.session, solving->request.calibrator, record, err));
    if (!qd_keeps_moments(&record->stored.settings))
        return qd_fail(err, QD_CONFLICT, "calibrator",
                       "'%s' has method=%s; name one that was fed the layer's inputs with method=moments", record->name,
                       qd_method_names[record->stored.settings.method]);
    const size_t inputs = record->stored.summary.inputs;
    solving->found = (qd_weight_moments){true, qd_summary_rows(&record->stored.summary), .dead_inputs = inputs};
    if (record->blob == 0)
        return QD_OK;

    float *numbers = QD_TRY_NEW(qd_arena_alloc(arena, 1, QD_CHUNK_BYTES, err));
    float *diagonal = QD_TRY_NEW(qd_arena_alloc(arena, inputs, sizeof *diagonal, err));
    solving->reader = (qd_moments_reader){solving->call, {inputs, record->blob}, .numbers = numbers};
    QD_TRY(qd_moments_read_diagonal(&solving->reader, diagonal, err));
    solving->source = (qd_moments_source){inputs, diagonal, qd_moments_read_row, &solving->reader};
    for (size_t input = 0; input < inputs; input++)
        solving->found.dead_inputs -= diagonal[input] > 0;
    solving->has_data = solving->found.dead_inputs < inputs;
    return QD_OK;
}

static qd_status check_width(const qd_solving *solving, const qd_weight *weight, qd_error *err)
{
    const size_t inputs = solving->calibrator.stored.summary.inputs;
    if (inputs == 0 || weight->shape.dims[1] == inputs)
        return QD_OK;
    return qd_fail(err, QD_CONFLICT, "calibrator", "'%s' has %zu inputs, and '%s' has shape %s; %s",
                   solving->calibrator.name, inputs, weight->name, qd_shape_text(&weight->shape).text,
                   weight->shape.dims[0] == inputs ? "send it transposed, as [outputs, inputs]"
                                                   : "name the calibrator of this layer's inputs");
}

static qd_status take_memory(qd_solving *solving, qd_error *err)
{
    const qd_context *context = &solving->call->context;
    const qd_solving_request *request = &solving->request;
    solving->held = QD_TRY_NEW(qd_arena_zeroed(context->arena, request->count, sizeof *solving->held, err));
    const qd_weight *largest = NULL;
    for (size_t i = 0; i < request->count; i++) {
        const qd_weight *weight = &request->weights[i];
        if (weight->kept)
            continue;
        solving->held[i].elements.arena = context->arena;
        QD_TRY(qd_buffer_reserve(&solving->held[i].elements, qd_weight_measure(weight).original, err));
        if (weight->method == QD_CLIP_GPTQ)
            QD_TRY(qd_solution_new(context->arena, &weight->format, &weight->shape, &solving->held[i].solution, err));
        largest = !largest || weight->shape.dims[0] > largest->shape.dims[0] ? weight : largest;
    }
    if (!largest || !solving->has_data)
        return QD_OK;
    const bool solves = largest->method == QD_CLIP_GPTQ;
    if (!solves)
        solving->restored =
            QD_TRY_NEW(qd_arena_alloc(context->arena, qd_shape_count(&largest->shape), sizeof(float), err));
    return qd_solver_room_new(context, &largest->shape, solves ? &largest->format : NULL, &solving->room, err);
}

qd_status qd_solving_new(qd_call *call, const qd_solving_request *request, qd_solving **out, qd_error *err)
{
    qd_solving *solving = *out = QD_TRY_NEW(qd_arena_zeroed(call->context.arena, 1, sizeof *solving, err));
    solving->call = call;
    solving->request = *request;
    QD_TRY(open_calibrator(solving, err));
    for (qd_weight *weight = request->weights; weight < request->weights + request->count; weight++) {
        if (weight->kept)
            continue;
        QD_TRY(check_width(solving, weight, err));
        weight->moments = solving->found;
        if (weight->method == QD_CLIP_GPTQ && !solving->has_data) {
            weight->method = QD_CLIP_MSE;
            weight->signed_scales = false;
        }
    }
    return take_memory(solving, err);
}

void qd_solving_add(qd_solving *solving, size_t index, const void *elements, size_t count)
{
    qd_buffer *held = &solving->held[index].elements;
    const size_t size = count * qd_element_size(solving->request.weights[index].element);
    memcpy(held->data + held->size, elements, size);
    held->size += size;
}

static qd_tensor held_tensor(const qd_solving *solving, size_t index)
{
    const qd_weight *weight = &solving->request.weights[index];
    return (qd_tensor){weight->element, weight->shape, solving->held[index].elements.data};
}

static qd_status build_factor(qd_arena *arena, void *state, const void **value, qd_error *err)
{
    qd_solving *solving = state;
    const qd_context *context = &solving->call->context;
    qd_factor *factor = QD_TRY_NEW(qd_arena_alloc(arena, 1, sizeof *factor, err));
    *value = factor;
    return qd_factor_moments(&(qd_context){context->kernels, arena, context->workers}, &solving->source,
                             solving->request.damping, &solving->running.monitor, factor, err);
}

static qd_status get_factor(qd_solving *solving, const qd_factor **out, qd_error *err)
{
    /* A restored backup could give out a blob's id a second time, so the diagonal is part of the key. */
    qd_arena *arena = solving->call->context.arena;
    qd_buffer identity = {.arena = arena};
    QD_TRY(qd_buffer_append(&identity, &solving->request.damping, sizeof solving->request.damping, err));
    QD_TRY(qd_buffer_append(&identity, solving->source.diagonal, solving->source.inputs * sizeof(float), err));
    const qd_record record = {.blob = solving->calibrator.blob, .header = qd_buffer_bytes(&identity)};
    const qd_cache_key key = {&record, .monitor = &solving->running.monitor};
    const void *factor = NULL;
    QD_TRY(qd_weight_cache_get(solving->call->service->factor_cache, key, qd_factor_bytes(solving->source.inputs),
                               build_factor, solving, arena, &factor, err));
    QD_TRY(qd_check_not_stopped(key.monitor, err));
    if (!factor)
        QD_TRY(build_factor(arena, solving, &factor, err));
    *out = factor;
    return QD_OK;
}

/* `factor` is NULL if the calibrator has seen no input other than 0. */
static qd_status quantize_weight(qd_solving *solving, const qd_factor *factor, size_t index, qd_upload *upload,
                                 qd_error *err)
{
    qd_weight *weight = &solving->request.weights[index];
    const qd_tensor tensor = held_tensor(solving, index);
    const qd_solver_job job = {&solving->call->context, factor, solving->room, &solving->running.monitor, &tensor};
    if (!factor || weight->method != QD_CLIP_GPTQ) {
        QD_TRY(qd_upload_add_whole(upload, weight, tensor.data, solving->restored, job.monitor, err));
        return factor ? qd_measure_output_error(&job, solving->restored, &weight->moments.output, err) : QD_OK;
    }
    qd_solution *solution = &solving->held[index].solution;
    QD_TRY(qd_solve(&job, &weight->format, weight->signed_scales, solution, err));
    weight->report = solution->report;
    weight->moments.output = solution->output;
    weight->moments.damping = factor->damping;
    return qd_upload_add_solved(upload, weight, &solution->quantized, err);
}

static qd_status about_weight(const qd_solving *solving, size_t index, qd_status status, qd_error *err)
{
    if (solving->request.count > 1 && (status == QD_NOT_FINITE || status == QD_UNUSABLE))
        qd_prefix_error(err, "tensor '%s'", solving->request.weights[index].name);
    return status;
}

static qd_status quantize_all(qd_solving *solving, qd_upload *upload, qd_error *err)
{
    qd_long_call *running = &solving->running;
    const qd_factor *factor = NULL;
    if (solving->room) {
        QD_TRY(get_factor(solving, &factor, err));
        /* A factor from the cache took no operations, and counts as done all the same. */
        const double skipped = qd_factor_operations(solving->source.inputs) - (double)running->done;
        qd_advance(&running->monitor, fmax(skipped, 0));
    }
    running->stage = "rounding";
    for (size_t i = 0; i < solving->request.count; i++) {
        if (solving->request.weights[i].kept)
            continue;
        running->name = solving->request.weights[i].name;
        QD_TRY(about_weight(solving, i, quantize_weight(solving, factor, i, upload, err), err));
    }
    return qd_check_not_stopped(&running->monitor, err);
}

/* Checks that the weight is finite. If it is the last of some partners to be measured, they get their global scale. */
static qd_status measure_weight(const qd_solving *solving, size_t index, qd_error *err)
{
    qd_weight *weight = &solving->request.weights[index];
    const qd_tensor tensor = held_tensor(solving, index);
    float amax = 0;
    QD_TRY(qd_extend_magnitude(&solving->call->context, &tensor.shape, qd_whole_piece(&tensor), "input", &amax, err));
    if (qd_dtype_has_global_scale(weight->format.scheme.dtype))
        weight->amax = amax;
    if (solving->request.partners[index])
        qd_note_partner_measured(solving->request.partners[index]);
    return QD_OK;
}

qd_status qd_solving_run(qd_solving *solving, qd_upload *upload, qd_error *err)
{
    qd_call *call = solving->call;
    const qd_solving_request *request = &solving->request;
    qd_long_call *running = &solving->running;
    running->call = call;
    running->session = request->session;
    running->name = request->calibrator;
    running->stage = "factoring";
    running->operations = 1 + qd_factor_operations(solving->source.inputs);
    size_t stored_bytes = 0;
    for (size_t i = 0; i < request->count; i++) {
        if (request->weights[i].kept)
            continue;
        const qd_tensor tensor = held_tensor(solving, i);
        QD_TRY(about_weight(solving, i, measure_weight(solving, i, err), err));
        if (solving->room)
            running->operations += qd_solve_operations(&tensor.shape);
        if (request->weights[i].method != QD_CLIP_GPTQ)
            running->operations += (double)qd_tensor_count(&tensor) * QD_ROUNDING_OPERATIONS;
        stored_bytes += qd_weight_measure(&request->weights[i]).stored;
    }
    QD_TRY(qd_upload_reserve(upload, stored_bytes, err));
    QD_TRY(qd_call_begin_work(call, err));
    qd_long_call_begin(running);
    const qd_status status = qd_long_call_end(running, quantize_all(solving, upload, err), err);
    qd_call_end_work(call);
    return status;
}
