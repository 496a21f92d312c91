/* The routes that store weights, either one tensor or a whole checkpoint. */
#include <string.h>

#include "api/formats/binary/opaque.h"
#include "api/params/globs.h"
#include "api/params/scheme_args.h"
#include "api/routes/routes.h"
#include "api/weights/solving.h"
#include "core/schemes/block_scales.h"
#include "core/schemes/scale.h"

enum { WORST_SHOWN = 5 };

/* An upload with fewer elements in all takes no work slot for its slabs, because quantizing them is quicker than
 * waiting for one. With a calibrator, qd_solving_run takes one whatever the size. */
enum { SMALL_UPLOAD_ELEMENTS = 16384 };

enum { SCALE_DTYPE_ORIGINAL = QD_BF16 + 1 };

typedef struct upload_args {
    qd_text_arg session;
    qd_text_arg name; /* Only the route for one weight has a name. */
    qd_tensor_arg input;
    qd_tensors_arg tensors;
    qd_format_args format;
    qd_number_arg global_scale, amax;
    qd_int_arg activations;
    qd_int_arg method;
    qd_int_arg scale_dtype; /* A qd_element, or SCALE_DTYPE_ORIGINAL. */
    qd_text_arg calibrator;
    qd_number_arg damping;
    qd_bool_arg signed_scales;
    qd_bool_arg linear;
    qd_texts_arg include;
    qd_texts_arg exclude;
} upload_args;

typedef struct upload_state {
    bool is_checkpoint;
    qd_weight settings; /* The scheme and method that the call's weights share. Each starts as a copy of this. */
    qd_weight *weights;
    qd_partners **partners;
    size_t count;
    qd_upload *upload;
    qd_solving *solving; /* NULL without a calibrator. */
    /* Why the calibrator cannot be used. The handler reports it, since only the whole body shows whether the call is a
     * retry that must get its first reply instead. */
    qd_error refusal;
} upload_state;

/* `curl -T model.safetensors .../weights/` appends the file's name to the URL, where it looks like a weight's name. */
static bool is_checkpoint(const qd_call *call, const upload_args *args)
{
    return !args->name.given ||
           (call->body.format == QD_BODY_SAFETENSORS && fnmatch("*.safetensors", args->name.value, 0) == 0);
}

static qd_status read_solver_settings(const upload_args *args, qd_weight *out, qd_error *err)
{
    if (out->method != QD_CLIP_GPTQ && (args->damping.given || args->signed_scales.given))
        return qd_fail(err, QD_INVALID, args->damping.given ? "damping" : "signed_scales",
                       "is read only by method=gptq; add that, or leave this out");
    if (out->method != QD_CLIP_GPTQ)
        return QD_OK;
    if (!args->calibrator.given)
        return qd_fail(err, QD_INVALID, "calibrator",
                       "is missing; feed the layer's inputs to /calibrate?method=moments, and name that calibrator");
    out->signed_scales =
        args->signed_scales.given ? args->signed_scales.value : qd_gains_from_signed_scales(&out->format.scheme);
    return qd_check_damping(args->damping.value, err);
}

static qd_status read_global_scale(const upload_args *args, qd_quant_format *format, qd_error *err)
{
    if (args->amax.given && (args->global_scale.given || !qd_dtype_has_global_scale(format->scheme.dtype)))
        return qd_fail(err, QD_INVALID, "amax", "is what nvfp4's global scale is derived from; leave it out with %s",
                       args->global_scale.given ? "global_scale" : "another dtype");
    if (args->amax.value < 0)
        return qd_fail(err, QD_INVALID, "amax", "%.9g is negative; send the largest magnitude", args->amax.value);
    return args->global_scale.given ? qd_set_global_scale(format, (float)args->global_scale.value, err) : QD_OK;
}

static qd_status read_settings(const upload_args *args, bool has_rows, qd_weight *out, qd_error *err)
{
    out->method = (qd_clip_method)args->method.value;
    QD_TRY(qd_format_from_args(&args->format, &out->format, err));
    QD_TRY(read_global_scale(args, &out->format, err));
    if (out->format.scheme.dtype.kind == QD_DTYPE_BINARY)
        return qd_fail(err, QD_INVALID, "dtype", "binary has no scale, so it cannot be stored; int2 is the narrowest");
    QD_TRY(qd_check_derivable(&out->format.scheme, err));
    if (has_rows && !args->format.scheme.axis.given && out->format.scheme.block_size == 0 &&
        !qd_format_has_tiles(&out->format)) {
        out->format.scheme.axis_count = 1;
        out->format.scheme.axes[0] = 0;
    }
    const qd_input_mode mode = (qd_input_mode)args->activations.value;
    const char *fault = qd_input_mode_fault(&out->format, mode);
    if (fault)
        return qd_fail(err, QD_INVALID, "activations", "%s does not suit these weights; %s", qd_input_mode_names[mode],
                       fault);
    return read_solver_settings(args, out, err);
}

/* Whether `include` explicitly asks for the tensor `name`, which overrides `defaults`, the default globs of `exclude`.
 * A glob of `include` does so if it matches `name` and contains the first word of a default glob, such as "embed". So
 * `*embed*` is explicit, and `model.*` is not. */
static bool is_asked_for(const qd_texts_arg *include, const qd_texts_arg *defaults, const char *name)
{
    for (size_t i = 0; i < include->count; i++)
        for (size_t k = 0; k < defaults->count; k++) {
            const char *glob = include->values[i], *word = defaults->values[k] + strlen("*");
            if (memmem(glob, strlen(glob), word, strcspn(word, "*.")) && qd_glob_matches(glob, name))
                return true;
        }
    return false;
}

static bool is_chosen(const upload_args *args, const char *name)
{
    if (args->include.given && !qd_globs_match(&args->include, name))
        return false;
    if (!args->exclude.given && (args->linear.value || is_asked_for(&args->include, &args->exclude, name)))
        return true;
    return !qd_globs_match(&args->exclude, name);
}

static bool is_kept(const upload_args *args, const qd_entry *named)
{
    /* A tensor of one-byte floats is already quantized. */
    const qd_tensor *tensor = &named->tensor;
    if (!qd_element_is_float(tensor->element) || qd_element_size(tensor->element) == 1)
        return true;
    return tensor->shape.rank < 2 || qd_tensor_count(tensor) == 0 || !is_chosen(args, named->name);
}

static void describe_weight(const upload_args *args, bool in_checkpoint, const qd_entry *named, qd_weight *weight)
{
    weight->name = in_checkpoint ? named->name : args->name.value;
    weight->element = named->tensor.element;
    weight->shape = named->tensor.shape;
    weight->kept = in_checkpoint && is_kept(args, named);
    if (weight->kept) {
        weight->method = weight->method == QD_CLIP_GPTQ ? QD_CLIP_MAX : weight->method;
        weight->signed_scales = false;
        weight->opaque_dtype = named->opaque_dtype;
        weight->excluded_by = args->exclude.given ? qd_globs_match(&args->exclude, weight->name) : NULL;
        return;
    }
    weight->is_linear = args->linear.value;
    weight->has_scale_dtype = args->scale_dtype.given;
    weight->has_input_mode = args->activations.given;
    weight->input_mode = (qd_input_mode)args->activations.value;
    qd_quant_format *format = &weight->format;
    *format = qd_format_for_input(&format->scheme, &format->blocks, weight->element);
    if (args->scale_dtype.given)
        format->scale_element = args->scale_dtype.value == SCALE_DTYPE_ORIGINAL ? qd_scale_element_for(weight->element)
                                                                                : (qd_element)args->scale_dtype.value;
    if (args->amax.given)
        format->blocks.global_scale = qd_global_scale_for(format, (float)args->amax.value);
}

static qd_status check_lone_tensor(const upload_args *args, const qd_tensors_arg *tensors, qd_error *err)
{
    if (tensors->count != 1)
        return qd_fail(err, QD_INVALID, "body",
                       "holds %zu tensors, and a weight is one; send a checkpoint to /sessions/%s/weights",
                       tensors->count, args->session.value);
    if (args->include.given || args->exclude.given)
        return qd_fail(err, QD_INVALID, args->include.given ? "include" : "exclude",
                       "chooses among the tensors of a checkpoint; leave it out for one weight");
    if (qd_tensor_count(&tensors->items[0].tensor) == 0)
        return qd_fail(err, QD_INVALID, "input", "has no elements; send at least one value");
    return qd_check_not_opaque(tensors->items[0].opaque_dtype, "input", err);
}

/* If a checkpoint is refused because of one tensor, this puts the tensor's name before the error's detail. */
static qd_status name_tensor_in_error(const upload_state *state, const qd_weight *weight, qd_status status,
                                      qd_error *err)
{
    if (state->is_checkpoint && (status == QD_INVALID || status == QD_NOT_FINITE || status == QD_UNUSABLE))
        qd_prefix_error(err, "tensor '%s'", weight->name);
    return status;
}

/* Refuses a scheme that does not fit the weight's shape, before any data arrives. */
static qd_status check_weight(const upload_args *args, const qd_weight *weight, qd_error *err)
{
    if (args->calibrator.given && !weight->kept && weight->shape.rank != 2)
        return qd_fail(err, QD_INVALID, "calibrator",
                       "is for matrices of [outputs, inputs], and this has shape %s; send it in a call without one",
                       qd_shape_text(&weight->shape).text);
    if (weight->method == QD_CLIP_GPTQ)
        QD_TRY(qd_check_solvable(&weight->format, weight->signed_scales, &weight->shape, err));
    qd_tiling tiling;
    return qd_weight_tiling(weight, &tiling, err);
}

static qd_status begin_solving(qd_call *call, const upload_args *args, upload_state *state, qd_error *err)
{
    const qd_solving_request request = {args->session.value, args->calibrator.value, args->damping.value,
                                        state->weights,      state->count,           state->partners};
    const qd_status status = qd_solving_new(call, &request, &state->solving, err);
    if (status != QD_NOT_FOUND && status != QD_CONFLICT)
        return status;
    state->refusal = *err;
    return QD_OK;
}

static qd_status begin(qd_call *call, const void *arguments, const qd_tensors_arg *tensors, qd_error *err)
{
    const upload_args *args = arguments;
    upload_state *state = call->state = QD_TRY_NEW(qd_arena_zeroed(call->context.arena, 1, sizeof(*state), err));
    state->is_checkpoint = is_checkpoint(call, args);
    if (!state->is_checkpoint)
        QD_TRY(check_lone_tensor(args, tensors, err));
    else if (tensors->count == 0)
        return qd_fail(err, QD_INVALID, "body", "holds no tensors; send a checkpoint (curl -T model.safetensors)");
    QD_TRY(read_settings(args, state->is_checkpoint || tensors->items[0].tensor.shape.rank > 0, &state->settings, err));

    state->count = tensors->count;
    state->weights = QD_TRY_NEW(qd_arena_alloc(call->context.arena, state->count, sizeof(*state->weights), err));
    size_t elements = 0;
    for (size_t i = 0; i < state->count; i++) {
        qd_weight *weight = &state->weights[i];
        *weight = state->settings;
        describe_weight(args, state->is_checkpoint, &tensors->items[i], weight);
        QD_TRY(name_tensor_in_error(state, weight, check_weight(args, weight, err), err));
        elements += qd_shape_count(&weight->shape);
    }
    QD_TRY(qd_find_partners(call, args->session.value, state->weights, state->count, &state->partners, err));
    if (args->calibrator.given)
        QD_TRY(begin_solving(call, args, state, err));
    return qd_upload_new(call, elements >= SMALL_UPLOAD_ELEMENTS, &state->upload, err);
}

static qd_status take_elements(qd_call *call, size_t tensor, const void *elements, size_t count, qd_error *err)
{
    const upload_state *state = call->state;
    qd_weight *weight = &state->weights[tensor];
    if (state->refusal.status != QD_OK)
        return QD_OK;
    if (!state->solving || weight->kept)
        return name_tensor_in_error(
            state, weight, qd_upload_add(state->upload, weight, state->partners[tensor], elements, count, err), err);
    qd_solving_add(state->solving, tensor, elements, count);
    return QD_OK;
}

static const qd_route_sink upload_sink = {.begin = begin, .elements = take_elements};

/* The ratio of noise to signal in the layer's output, if that was measured with a calibrator's moments, and otherwise
 * in the weight itself. */
static double noise_to_signal(const qd_weight *weight)
{
    if (weight->moments.output.signal > 0)
        return weight->moments.output.noise / weight->moments.output.signal;
    return weight->kept || weight->report.noise == 0 ? 0 : weight->report.noise / weight->report.signal;
}

static void put_worst(qd_value *reply, const upload_state *state)
{
    const qd_weight *worst[WORST_SHOWN + 1];
    size_t count = 0;
    for (size_t i = 0; i < state->count; i++) {
        const qd_weight *weight = &state->weights[i];
        if (noise_to_signal(weight) == 0)
            continue;
        size_t place = count;
        for (; place > 0 && noise_to_signal(worst[place - 1]) < noise_to_signal(weight); place--)
            worst[place] = worst[place - 1];
        worst[place] = weight;
        count = qd_min_size(count + 1, WORST_SHOWN);
    }
    qd_value *list = qd_put_array(reply, "worst");
    for (size_t i = 0; i < count; i++) {
        qd_value *item = qd_put_object(list, NULL);
        qd_put_text(item, "name", worst[i]->name);
        qd_put_weight_report(item, worst[i]);
    }
}

static void put_checkpoint(qd_value *reply, const upload_state *state)
{
    /* The quantized weights have one method and one calibrator, and their errors add up. */
    qd_weight all = state->settings;
    /* The reply has this method if no weight is quantized. A kept weight's method is never gptq. */
    all.method = state->weights[0].method;
    size_t kept = 0;
    for (const qd_weight *weight = state->weights; weight < state->weights + state->count; weight++) {
        kept += weight->kept;
        if (weight->kept)
            continue;
        const qd_output_error earlier = all.moments.output;
        all.method = weight->method;
        all.moments = weight->moments;
        all.moments.output.signal += earlier.signal;
        all.moments.output.noise += earlier.noise;
        qd_report_merge(&all.report, &weight->report);
    }
    qd_put_int(reply, "quantized", (int64_t)(state->count - kept));
    qd_put_int(reply, "kept", (int64_t)kept);
    qd_value *non_finite = NULL;
    for (size_t i = 0; i < state->count; i++)
        if (state->weights[i].has_non_finite) {
            non_finite = non_finite ? non_finite : qd_put_array(reply, "non_finite");
            qd_put_text(non_finite, NULL, state->weights[i].name);
        }
    qd_put_format(reply, &state->settings.format);
    qd_put_weight_method(reply, &all);
    qd_put_weight_sizes(reply, state->weights, state->count);
    qd_put_weight_report(reply, &all);
    put_worst(reply, state);
}

static qd_status publish(qd_call *call, qd_txn *txn, const qd_session *session, void *work_state, qd_error *err)
{
    const upload_state *state = work_state;
    QD_TRY(qd_upload_publish(state->upload, txn, session->id, state->weights, state->count, err));
    qd_put_text(call->reply, "session", session->id);
    if (state->is_checkpoint) {
        put_checkpoint(call->reply, state);
    } else {
        qd_put_text(call->reply, "name", state->weights[0].name);
        qd_put_weight(call->reply, &state->weights[0]);
    }
    return QD_OK;
}

static qd_status handle_upload(qd_call *call, const void *arguments, qd_error *err)
{
    const upload_args *args = arguments;
    const upload_state *state = call->state;
    if (state->solving) {
        bool is_answered = false;
        QD_TRY(qd_call_replay(call, args->session.value, &is_answered, err));
        if (is_answered)
            return QD_OK;
        *err = state->refusal;
        QD_TRY(err->status);
        QD_TRY(qd_solving_run(state->solving, state->upload, err));
    }
    const qd_write write = {
        /* A session that was deleted during a long solve must not come back with these weights alone. */
        .kind = state->solving ? QD_WRITE_EXISTING : QD_WRITE_CREATING,
        .session = args->session.value,
        .work = publish,
        .state = call->state};
    return qd_call_write(call, &write, err);
}

static const char *const scale_dtypes[] = {
    [QD_F32] = "float32", [QD_F16] = "float16", [QD_BF16] = "bfloat16", [SCALE_DTYPE_ORIGINAL] = "original", NULL};

static const qd_field checkpoint_fields[] = {
    {QD_FIELD(upload_args, session, SESSION), .required = true, .help = "The session, which is made if need be."},
    {QD_FIELD(upload_args, tensors, NAMED),
     .help = "A checkpoint's tensors, by name: a safetensors or .npz body, or a JSON object."},
    {.type = QD_FIELD_GROUP, .offset = offsetof(upload_args, format), .fields = qd_format_fields},
    {QD_FIELD(upload_args, global_scale, FLOAT),
     .help = "For nvfp4: the global scale of all that this call quantizes, in the convention's own direction."},
    {QD_FIELD(upload_args, amax, FLOAT),
     .help = "For nvfp4: the magnitude from which that global scale follows. By default each weight takes the largest "
             "in itself and the layers that vLLM fuses it with."},
    {QD_FIELD(upload_args, method, CHOICE), .choices = qd_clip_method_names, .fallback = "max",
     .help = "max spans each group's whole range; mse clips it to where the squared error is least; gptq chooses the "
             "codes for the least error in the layer's output, and needs a calibrator."},
    {QD_FIELD(upload_args, calibrator, NAME), .help = "The session's calibrator with the moments of the layer's "
                                                      "inputs. With any method, the report gains output_sqnr_db."},
    {QD_FIELD(upload_args, damping, DOUBLE), .fallback = "0.1",
     .help = "For gptq: the share by which the moments' diagonal is raised, from 0 to 1000. It rises if they do not "
             "factor."},
    {QD_FIELD(upload_args, signed_scales, BOOL),
     .help =
         "For gptq: lets a scale be negative, so that all codes are used. True by default for a symmetric int dtype."},
    {QD_FIELD(upload_args, scale_dtype, CHOICE), .choices = scale_dtypes,
     .help = "Rounds each scale to this type before the codes are chosen, and exports it so. original is each tensor's "
             "own."},
    {QD_FIELD(upload_args, linear, BOOL), .fallback = "false",
     .help = "Vouches that all that this call quantizes are [out, in] weights of Linear layers, whatever their names. "
             "exclude then has no default."},
    {QD_FIELD(upload_args, activations, CHOICE), .choices = qd_input_mode_names,
     .help = "How an export has the loader quantize these layers' inputs, whatever the export's own activations says."},
    {QD_FIELD(upload_args, include, TEXTS),
     .help = "Globs for a checkpoint: a tensor whose name matches none is kept as it came. One that spells "
             "out a word of exclude's default overrides that default."},
    {QD_FIELD(upload_args, exclude, TEXTS), .fallback = QD_DEFAULT_EXCLUDE,
     .help = "Globs for a checkpoint, in place of the default: a tensor whose name matches one is kept as it came."},
    {0},
};

static const qd_field put_fields[] = {
    {QD_FIELD(upload_args, name, NAME), .required = true,
     .help = "The weight's name. A safetensors body under a name that ends in .safetensors is a checkpoint."},
    {QD_FIELD(upload_args, input, TENSOR), .main = true,
     .help = "The weight. Without axis and block_size it gets one scale for each index of its first dimension."},
    {.type = QD_FIELD_GROUP, .fields = checkpoint_fields},
    {0},
};

const qd_route qd_upload_routes[] = {
    {.methods = QD_POST | QD_PUT,
     .path = "/sessions/{session}/weights",
     .access = QD_WRITES_SESSION,
     .summary = "Quantize and store a checkpoint, or one shard of it, all or nothing",
     .flags = QD_ROUTE_TAKES_OPAQUE,
     .fields = checkpoint_fields,
     .args_size = sizeof(upload_args),
     .sink = &upload_sink,
     .handle = handle_upload},
    {.methods = QD_PUT,
     .path = "/sessions/{session}/weights/{name}",
     .access = QD_WRITES_SESSION,
     .summary = "Quantize and store one weight, in place of any with its name",
     .flags = QD_ROUTE_TAKES_OPAQUE,
     .fields = put_fields,
     .args_size = sizeof(upload_args),
     .sink = &upload_sink,
     .handle = handle_upload},
    {0},
};
