/* The route that exports a session's calibrators or weights as a file for another tool. */
#include "api/calibration/describe.h"
#include "api/calibration/state_file.h"
#include "api/calibration/threshold_cache.h"
#include "api/exports/compressed_tensors.h"
#include "api/exports/ranges.h"
#include "api/params/globs.h"
#include "api/routes/routes.h"

typedef enum target { ONNXRUNTIME, TENSORRT, PYTORCH_QUANTIZATION, STATE, COMPRESSED_TENSORS } target;

static const char *const target_names[] = {
    "onnxruntime", "tensorrt", "pytorch_quantization", "state", "compressed-tensors", NULL,
};

static const char *const model_dtypes[] = {"float32", "float16", NULL};

typedef struct export_args {
    qd_text_arg session;
    qd_int_arg to;
    qd_texts_arg include;
    qd_texts_arg exclude;
    qd_reading_args reading;
    qd_int_arg model_dtype;
    qd_int_arg trt_version;
    qd_checkpoint_export_args checkpoint;
} export_args;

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
    {QD_FIELD(export_args, checkpoint, GROUP), .fields = qd_checkpoint_export_fields},
    {0},
};

static const qd_field merge_fields[] = {
    {QD_FIELD(export_args, session, SESSION), .required = true, .help = "The session."},
    {QD_FIELD(export_args, to, CHOICE), .choices = target_names, .required = true,
     .help = "The format, which must be compressed-tensors, with file=config."},
    {QD_FIELD(export_args, checkpoint, GROUP), .fields = qd_checkpoint_export_fields},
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
        {"file", args->checkpoint.file.given, to == COMPRESSED_TENSORS},
        {"activations", args->checkpoint.activations.given, to == COMPRESSED_TENSORS},
    };
    for (size_t i = 0; i < QD_COUNT(parameters); i++)
        if (parameters[i].given && !parameters[i].is_read)
            return qd_fail(err, QD_INVALID, parameters[i].name, "means nothing for to=%s; leave it out",
                           target_names[to]);
    return QD_OK;
}

static qd_status read_selected(qd_call *call, const export_args *args, qd_calibrator_list *out, qd_error *err)
{
    const qd_depth depth = args->to.value == STATE ? QD_READ_AMAXS : QD_READ_SUMMARY;
    QD_TRY(qd_read_calibrators(call, args->session.value, NULL, depth, out, err));
    const size_t total = out->count;
    if (total == 0)
        return qd_fail(err, QD_CONFLICT, "session", "'%s' has no calibrators to export; send batches to /calibrate",
                       args->session.value);
    out->count = 0;
    for (size_t i = 0; i < total; i++) {
        const char *name = out->items[i].name;
        if ((!args->include.given || qd_globs_match(&args->include, name)) && !qd_globs_match(&args->exclude, name))
            out->items[out->count++] = out->items[i];
    }
    if (out->count == 0)
        return qd_fail(err, QD_CONFLICT, args->include.given ? "include" : "exclude",
                       "leaves none of the session's %zu calibrators, such as '%s'; change the globs", total,
                       out->items[0].name);
    return QD_OK;
}

static qd_status choose_ranges(qd_call *call, const qd_calibrator_list *list, const qd_reading_args *reading,
                               qd_exported_ranges *out, qd_error *err)
{
    qd_calibrator_settings *settings = NULL;
    QD_TRY(qd_settings_for_list(call->context.arena, list, reading, NULL, &settings, err));
    *out = (qd_exported_ranges){qd_arena_alloc(call->context.arena, list->count, sizeof *out->items, err), list->count};
    if (!out->items)
        return qd_failure(err);
    for (size_t i = 0; i < list->count; i++) {
        const qd_calibrator_record *record = &list->items[i];
        const qd_status status =
            qd_check_not_empty(&record->stored, "send it a batch, or leave it out with exclude", err);
        QD_TRY(qd_about_calibrator(record->name, status, err));
        out->items[i].record = record;
        QD_TRY(qd_recall_range(call, &settings[i], &record->stored.summary, &out->items[i].range, err));
    }
    return QD_OK;
}

static qd_status handle_export(qd_call *call, const void *untyped, qd_error *err)
{
    const export_args *args = untyped;
    QD_TRY(check_parameters_are_read(args, err));
    const bool merges = call->route->flags & QD_ROUTE_READS_FILE;
    if (args->to.value == COMPRESSED_TENSORS)
        return qd_export_compressed_tensors(call, args->session.value, &args->checkpoint, merges, err);
    if (merges)
        return qd_fail(err, QD_INVALID, "to", "only compressed-tensors takes a body; ask for %s with GET",
                       target_names[args->to.value]);

    qd_calibrator_list list;
    QD_TRY(read_selected(call, args, &list, err));
    if (args->to.value == STATE) {
        QD_TRY(qd_put_state_file(&call->context, call->reply, &list, err));
        return qd_call_encode_as(call, QD_REPLY_SAFETENSORS, err);
    }

    qd_exported_ranges ranges;
    QD_TRY(choose_ranges(call, &list, &args->reading, &ranges, err));
    if (args->to.value == ONNXRUNTIME)
        return qd_export_onnxruntime(call, &ranges, model_dtypes[args->model_dtype.value], err);
    if (args->to.value == TENSORRT)
        return qd_export_tensorrt(call, &ranges, args->trt_version.value, err);
    return qd_export_pytorch_quantization(call, &ranges, err);
}

const qd_route qd_export_routes[] = {
    {
        .methods = QD_GET,
        .path = "/sessions/{session}/export",
        .summary = "Write a session as a file that another tool, or /merge, loads unchanged.",
        .flags = QD_ROUTE_ALWAYS_HEAVY,
        .fields = export_fields,
        .args_size = sizeof(export_args),
        .handle = handle_export,
    },
    {
        .methods = QD_POST | QD_PUT,
        .path = "/sessions/{session}/export",
        .summary = "Add the session's quantization_config to a model's config.json.",
        .flags = QD_ROUTE_ALWAYS_HEAVY | QD_ROUTE_READS_FILE,
        .fields = merge_fields,
        .args_size = sizeof(export_args),
        .handle = handle_export,
    },
    {0},
};
