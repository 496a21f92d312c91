/* The route that exports a session's calibrators or weights as a file for another tool. */
#include "api/blobs.h"
#include "api/calibration/describe.h"
#include "api/calibration/state_file.h"
#include "api/calibration/threshold_cache.h"
#include "api/exports/compressed_tensors/checkpoint.h"
#include "api/exports/ranges.h"
#include "api/params/globs.h"
#include "api/routes/routes.h"

typedef enum target { ONNXRUNTIME, TENSORRT, PYTORCH_QUANTIZATION, STATE, COMPRESSED_TENSORS } target;

static const char *const target_names[] = {
    "onnxruntime", "tensorrt", "pytorch_quantization", "state", "compressed-tensors", NULL,
};

enum { FILE_MODEL, FILE_CONFIG };

static const char *const files[] = {[FILE_MODEL] = "model", [FILE_CONFIG] = "config", NULL};
static const char *const kv_caches[] = {[false] = "float", [true] = "fp8", NULL};
static const char *const model_dtypes[] = {"float32", "float16", NULL};

typedef struct export_args {
    qd_text_arg session;
    qd_int_arg to;
    qd_texts_arg include;
    qd_texts_arg exclude;
    qd_reading_args reading;
    qd_int_arg model_dtype;
    qd_int_arg trt_version;
    qd_int_arg file;
    qd_int_arg activations;
    qd_int_arg kv_cache;
    qd_bool_arg vllm_only;
} export_args;

static const qd_field checkpoint_fields[] = {
    {QD_FIELD(export_args, file, CHOICE), .choices = files, .fallback = "model",
     .help = "For compressed-tensors: model is model.safetensors, and config is what config.json needs."},
    {QD_FIELD(export_args, activations, CHOICE), .choices = qd_input_mode_names, .fallback = "float",
     .help =
         "For compressed-tensors: has the loader quantize the layers' inputs too, with scales that it finds as it runs "
         "(per_token, dynamic) or that come from the session's calibrators (static). Give the same for both files."},
    {QD_FIELD(export_args, kv_cache, CHOICE), .choices = kv_caches, .fallback = "float",
     .help = "For compressed-tensors: fp8 adds the scales of the KV cache, from the session's calibrators. Give the "
             "same for both files."},
    {QD_FIELD(export_args, vllm_only, BOOL), .fallback = "false",
     .help =
         "For compressed-tensors: also writes schemes that transformers would load wrongly, such as nvfp4 experts."},
    {0},
};

static const qd_field export_fields[] = {
    {QD_FIELD(export_args, session, SESSION), .required = true, .help = "The session."},
    {QD_FIELD(export_args, to, CHOICE), .choices = target_names, .required = true,
     .help = "The format. compressed-tensors holds the session's weights, and the others its calibrators."},
    {QD_FIELD(export_args, include, TEXTS), .help = "Globs: only calibrators whose names match one are written."},
    {QD_FIELD(export_args, exclude, TEXTS), .help = "Globs: calibrators whose names match one are left out."},
    {QD_FIELD(export_args, reading, GROUP), .fields = qd_reading_fields},
    {QD_FIELD(export_args, model_dtype, CHOICE), .choices = model_dtypes, .fallback = "float32",
     .help = "For onnxruntime: the type of the model's activations."},
    {QD_FIELD(export_args, trt_version, INT), .min = 1, .max = 99999999, .fallback = "101600",
     .help = "For tensorrt: the version that will read the file, as 101600 for 10.16.0 or 8601 for 8.6.1."},
    {.type = QD_FIELD_GROUP, .fields = checkpoint_fields},
    {0},
};

static const qd_field merge_fields[] = {
    {QD_FIELD(export_args, session, SESSION), .required = true, .help = "The session."},
    {QD_FIELD(export_args, to, CHOICE), .choices = target_names, .required = true,
     .help = "The format, which must be compressed-tensors, with file=config."},
    {.type = QD_FIELD_GROUP, .fields = checkpoint_fields},
    {0},
};

static qd_status check_parameters_are_read(const export_args *args, qd_error *err)
{
    const target to = (target)args->to.value;
    const struct {
        const char *name;
        bool given, is_read;
    } parameters[] = {
        {"include", args->include.given, to <= STATE},
        {"exclude", args->exclude.given, to <= STATE},
        {"method", args->reading.method.given, to < STATE},
        {"percentile", args->reading.percentile.given, to < STATE},
        {"model_dtype", args->model_dtype.given, to == ONNXRUNTIME},
        {"trt_version", args->trt_version.given, to == TENSORRT},
        {"file", args->file.given, to == COMPRESSED_TENSORS},
        {"activations", args->activations.given, to == COMPRESSED_TENSORS},
        {"kv_cache", args->kv_cache.given, to == COMPRESSED_TENSORS},
        {"vllm_only", args->vllm_only.given, to == COMPRESSED_TENSORS},
    };
    for (size_t i = 0; i < QD_COUNT(parameters); i++)
        if (parameters[i].given && !parameters[i].is_read)
            return qd_fail(err, QD_INVALID, parameters[i].name, "means nothing for to=%s; leave it out",
                           target_names[to]);
    return QD_OK;
}

/* `left_out` gets the calibrators that `include` and `exclude` do not choose. */
static qd_status read_selected(qd_call *call, const export_args *args, qd_calibrator_list *out,
                               qd_calibrator_list *left_out, qd_error *err)
{
    const qd_depth depth = args->to.value == STATE ? QD_READ_AMAXS : QD_READ_SUMMARY;
    QD_TRY(qd_read_calibrators(call, args->session.value, NULL, depth, out, err));
    const size_t total = out->count;
    if (total == 0)
        return qd_fail(err, QD_CONFLICT, "session", "'%s' has no calibrators to export; send batches to /calibrate",
                       args->session.value);
    left_out->items = QD_TRY_NEW(qd_arena_alloc(call->context.arena, total, sizeof *left_out->items, err));
    out->count = left_out->count = 0;
    for (size_t i = 0; i < total; i++) {
        const char *name = out->items[i].name;
        if ((!args->include.given || qd_globs_match(&args->include, name)) && !qd_globs_match(&args->exclude, name))
            out->items[out->count++] = out->items[i];
        else
            left_out->items[left_out->count++] = out->items[i];
    }
    if (out->count == 0)
        return qd_fail(err, QD_CONFLICT, args->include.given ? "include" : "exclude",
                       "leaves none of the session's %zu calibrators, such as '%s'; change the globs", total,
                       out->items[0].name);
    return QD_OK;
}

static qd_status choose_ranges(qd_call *call, const qd_calibrator_list *list, const qd_reading_args *reading,
                               qd_chosen_range **out, qd_error *err)
{
    qd_calibrator_settings *settings = NULL;
    QD_TRY(qd_settings_for_list(call->context.arena, list, reading, NULL, &settings, err));
    *out = QD_TRY_NEW(qd_arena_alloc(call->context.arena, list->count, sizeof **out, err));
    for (size_t i = 0; i < list->count; i++) {
        const qd_calibrator_record *record = &list->items[i];
        const qd_status status =
            qd_check_not_empty(&record->stored, "send it a batch, or leave it out with exclude", err);
        QD_TRY(qd_about_calibrator(record->name, status, err));
        QD_TRY(qd_recall_range(call, &settings[i], &record->stored.summary, &(*out)[i], err));
    }
    return QD_OK;
}

/* Whether each blob of `list` is that of one of `leased`. Both are in the order of their names. */
static bool are_leased(const qd_calibrator_list *list, const qd_record *leased, size_t leased_count)
{
    for (size_t i = 0, at = 0; i < list->count; i++) {
        while (list->items[i].blob != 0 && at < leased_count && leased[at].blob != list->items[i].blob)
            at++;
        if (list->items[i].blob != 0 && at == leased_count)
            return false;
    }
    return true;
}

/* Moments are read while the file is sent, so their blobs need a lease. Leasing is a transaction of its own, and
 * another call may replace a blob in between. So this reads and leases in turn, until a read finds only blobs that are
 * already leased. */
static qd_status export_state(qd_call *call, const export_args *args, qd_error *err)
{
    enum { MOST_TRIES = 16 };
    qd_arena *arena = call->context.arena;
    qd_lease *lease = NULL;
    qd_record *leased = NULL;
    size_t leased_count = 0;
    for (int tries = 0; tries < MOST_TRIES; tries++) {
        qd_calibrator_list list, left_out;
        QD_TRY(read_selected(call, args, &list, &left_out, err));
        if (are_leased(&list, leased, leased_count))
            return qd_send_state_file(call, &list, err);
        if (!lease)
            QD_TRY(qd_lease_in_arena(arena, call->service->store, &lease, err));
        QD_TRY(qd_store_lease_records(lease, arena, QD_RECORD_CALIBRATOR, args->session.value, false, &leased,
                                      &leased_count, err));
    }
    return qd_fail(err, QD_BUSY, NULL, "other calls keep changing the moments; retry, or freeze the session first");
}

/* With `merges`, the call's body is the model's config.json. */
static qd_status export_checkpoint(qd_call *call, const export_args *args, bool merges, qd_error *err)
{
    qd_arena *arena = call->context.arena;
    const char *session = args->session.value;
    qd_checkpoint checkpoint = {call, session, .input_mode = (qd_input_mode)args->activations.value,
                                .has_kv_cache = args->kv_cache.value != 0, .is_vllm_only = args->vllm_only.value};
    if (merges && args->file.value != FILE_CONFIG)
        return qd_fail(err, QD_INVALID, "file",
                       "must be config when a config.json is sent; ask for the model with GET");
    if (merges)
        QD_TRY(qd_read_model_config(&checkpoint, err));
    qd_lease *lease;
    qd_record *records;
    QD_TRY(qd_lease_in_arena(arena, call->service->store, &lease, err));
    QD_TRY(qd_store_lease_records(lease, arena, QD_RECORD_WEIGHT, session, false, &records, &checkpoint.count, err));
    QD_TRY(qd_weight_decode_all(arena, records, checkpoint.count, &checkpoint.weights, err));
    for (size_t i = 0; i < checkpoint.count; i++)
        checkpoint.has_blocks |= qd_block_number(checkpoint.weights[i].name) != NULL;
    QD_TRY(qd_checkpoint_check(&checkpoint, err));
    QD_TRY(qd_find_calibrated_scales(&checkpoint, err));
    if (args->file.value == FILE_MODEL)
        return qd_send_model_file(&checkpoint, err);
    return qd_send_config_file(&checkpoint, merges, err);
}

static qd_status handle_export(qd_call *call, const void *untyped, qd_error *err)
{
    const export_args *args = untyped;
    QD_TRY(check_parameters_are_read(args, err));
    const bool merges = call->route->flags & QD_ROUTE_READS_FILE;
    if (args->to.value == COMPRESSED_TENSORS)
        return export_checkpoint(call, args, merges, err);
    if (merges)
        return qd_fail(err, QD_INVALID, "to", "only compressed-tensors takes a body; ask for %s with GET",
                       target_names[args->to.value]);

    if (args->to.value == STATE)
        return export_state(call, args, err);

    qd_calibrator_list list, left_out;
    QD_TRY(read_selected(call, args, &list, &left_out, err));
    qd_chosen_range *ranges;
    QD_TRY(choose_ranges(call, &list, &args->reading, &ranges, err));
    if (args->to.value == ONNXRUNTIME)
        return qd_export_onnxruntime(call, &list, ranges, &left_out, model_dtypes[args->model_dtype.value], err);
    if (args->to.value == TENSORRT)
        return qd_export_tensorrt(call, &list, ranges, args->trt_version.value, err);
    return qd_export_pytorch_quantization(call, &list, ranges, err);
}

const qd_route qd_export_routes[] = {
    {
        .methods = QD_GET,
        .path = "/sessions/{session}/export",
        .access = QD_READS_SESSION,
        .summary = "Write a session as a file that another tool, or /merge, loads unchanged.",
        .flags = QD_ROUTE_ALWAYS_HEAVY | QD_ROUTE_RESUMABLE,
        .fields = export_fields,
        .args_size = sizeof(export_args),
        .handle = handle_export,
    },
    {
        .methods = QD_POST | QD_PUT,
        .path = "/sessions/{session}/export",
        .access = QD_READS_SESSION,
        .summary = "Add the session's quantization_config to a model's config.json.",
        .flags = QD_ROUTE_ALWAYS_HEAVY | QD_ROUTE_READS_FILE,
        .fields = merge_fields,
        .args_size = sizeof(export_args),
        .handle = handle_export,
    },
    {0},
};
