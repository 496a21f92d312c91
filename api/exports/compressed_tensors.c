#include "api/exports/compressed_tensors.h"

#include <stdlib.h>
#include <string.h>

#include "api/blobs.h"
#include "api/exports/compressed_tensors_ignore.h"
#include "api/exports/compressed_tensors_parts.h"
#include "api/exports/compressed_tensors_rules.h"

enum { FILE_MODEL, FILE_CONFIG };
enum { ACTIVATIONS_FLOAT, ACTIVATIONS_PER_TOKEN };
enum { MOST_TENSORS_PER_WEIGHT = 4 };

static const char *const files[] = {[FILE_MODEL] = "model", [FILE_CONFIG] = "config", NULL};
static const char *const activations[] = {[ACTIVATIONS_FLOAT] = "float", [ACTIVATIONS_PER_TOKEN] = "per_token", NULL};

const qd_field qd_checkpoint_export_fields[] = {
    {QD_FIELD(qd_checkpoint_export_args, file, CHOICE), .choices = files, .fallback = "model",
     .help = "For compressed-tensors: model is model.safetensors, and config is what config.json needs."},
    {QD_FIELD(qd_checkpoint_export_args, activations, CHOICE), .choices = activations, .fallback = "float",
     .help =
         "For compressed-tensors: per_token has the loader quantize activations too. Give the same for both files."},
    {0},
};

typedef struct export_job {
    qd_arena *arena;
    qd_checkpoint checkpoint;
    qd_model_config model;
    qd_scheme scheme;
    bool per_token;
} export_job;

static bool is_float(const export_job *job)
{
    return job->scheme.dtype.kind != QD_DTYPE_INT;
}

static bool is_packed(const export_job *job)
{
    return !is_float(job) && !job->per_token;
}

static qd_value *put_codes(qd_value *group, const char *name, const export_job *job, bool is_dynamic,
                           const char *strategy)
{
    qd_value *codes = qd_put_object(group, name);
    qd_put_int(codes, "num_bits", job->scheme.dtype.bits);
    qd_put_text(codes, "type", is_float(job) ? "float" : "int");
    qd_put_bool(codes, "symmetric", job->scheme.symmetric);
    qd_put_bool(codes, "dynamic", is_dynamic);
    qd_put_text(codes, "strategy", strategy);
    return codes;
}

static qd_status put_config(qd_value *config, const export_job *job, qd_error *err)
{
    const char *format = is_packed(job) ? "pack-quantized" : is_float(job) ? "float-quantized" : "int-quantized";
    qd_put_text(config, "quant_method", "compressed-tensors");
    qd_put_text(config, "quantization_status", "compressed");
    qd_put_text(config, "format", format);
    /* Such a model's code reads its layers' float weights, so transformers must make them while it loads. */
    if (job->model.is_encoder_decoder)
        qd_put_bool(config, "dequantize", true);
    QD_TRY(qd_put_ignored(job->arena, qd_put_array(config, "ignore"), &job->checkpoint, err));

    qd_value *group = qd_put_object(qd_put_object(config, "config_groups"), "group_0");
    qd_put_text(qd_put_array(group, "targets"), NULL, "Linear");
    qd_put_text(group, "format", format);
    if (job->per_token)
        put_codes(group, "input_activations", job, true, "token");
    else
        qd_put_null(group, "input_activations");
    qd_value *weights = put_codes(group, "weights", job, false, job->scheme.block_size != 0 ? "group" : "channel");
    if (job->scheme.block_size != 0)
        qd_put_int(weights, "group_size", (int64_t)job->scheme.block_size);
    else
        qd_put_null(weights, "group_size");
    return QD_OK;
}

/* One tensor of the file. */
typedef struct file_tensor {
    const char *name;
    qd_tensor tensor;
    qd_stream_part part;
} file_tensor;

typedef struct file_plan {
    qd_arena *arena;
    file_tensor *tensors;
    size_t count;
} file_plan;

static qd_status add_tensor(file_plan *plan, const char *suffix, qd_tensor tensor, qd_stream_part part, qd_error *err)
{
    const char *name = qd_arena_format(plan->arena, err, "%s%s", part.source->weight.name, suffix);
    part.size = qd_tensor_size(&tensor);
    plan->tensors[plan->count++] = (file_tensor){name, tensor, part};
    return name ? QD_OK : qd_failure(err);
}

static qd_tensor matrix(qd_element element, size_t rows, size_t columns)
{
    return (qd_tensor){element, {2, {rows, columns}}, NULL};
}

static qd_status add_weight(file_plan *plan, const export_job *job, const qd_weight_source *source, qd_error *err)
{
    const qd_weight *weight = &source->weight;
    if (weight->kept || !is_packed(job))
        QD_TRY(add_tensor(plan, "", qd_view_tensor(weight, QD_VIEW_CODES),
                          (qd_stream_part){source, .view = QD_VIEW_CODES}, err));
    if (weight->kept)
        return QD_OK;

    const int bits = job->scheme.dtype.bits;
    const size_t rows = weight->shape.dims[0], columns = weight->shape.dims[1];
    const size_t groups = job->scheme.block_size != 0 ? columns / job->scheme.block_size : 1;
    const qd_element scale_element = qd_exported_scale_element(weight);
    QD_TRY(add_tensor(
        plan, "_scale", matrix(scale_element, rows, groups),
        (qd_stream_part){source, QD_VIEW_SCALES, .convert = scale_element != QD_F32 ? qd_narrow_scales : NULL}, err));
    if (!is_packed(job))
        return QD_OK;
    QD_TRY(add_tensor(plan, "_packed", matrix(QD_I32, rows, qd_packed_words(columns, bits)),
                      (qd_stream_part){source, QD_VIEW_CODES, .convert = qd_pack_rows}, err));
    QD_TRY(add_tensor(plan, "_shape", (qd_tensor){QD_I64, qd_vector_shape(2), NULL},
                      (qd_stream_part){source, .convert = qd_write_dimensions}, err));
    if (job->scheme.symmetric)
        return QD_OK;
    return add_tensor(plan, "_zero_point", matrix(QD_I32, qd_packed_words(rows, bits), groups),
                      (qd_stream_part){source, QD_VIEW_ZERO_POINTS, .convert = qd_pack_columns}, err);
}

static int compare_tensors(const void *a, const void *b)
{
    return strcmp(((const file_tensor *)a)->name, ((const file_tensor *)b)->name);
}

/* The header lists the tensors by name. Their data keeps that order, for readers that take it in one pass, unless a
 * tensor would then be misaligned. In that case it goes by falling element size, which aligns every one. */
static void lay_out(const file_plan *plan, qd_header_entry *entries, qd_stream_part *parts)
{
    bool is_aligned = true;
    for (size_t i = 0, offset = 0; i < plan->count; offset += plan->tensors[i++].part.size)
        is_aligned &= offset % qd_element_size(plan->tensors[i].tensor.element) == 0;
    for (size_t size = sizeof(int64_t), placed = 0, offset = 0; placed < plan->count; size /= 2)
        for (size_t i = 0; i < plan->count; i++) {
            const file_tensor *tensor = &plan->tensors[i];
            if (!is_aligned && qd_element_size(tensor->tensor.element) != size)
                continue;
            entries[i] =
                (qd_header_entry){tensor->name, &tensor->tensor, tensor->part.source->weight.opaque_dtype, offset};
            parts[placed++] = tensor->part;
            offset += tensor->part.size;
        }
}

static qd_status send_model(qd_call *call, const export_job *job, qd_error *err)
{
    const size_t count = job->checkpoint.count;
    file_plan plan = {job->arena, qd_arena_alloc(job->arena, count * MOST_TENSORS_PER_WEIGHT, sizeof(file_tensor), err),
                      0};
    qd_weight_source *sources = qd_arena_alloc(job->arena, count, sizeof(*sources), err);
    qd_stream_part *parts = qd_arena_alloc(job->arena, count * MOST_TENSORS_PER_WEIGHT, sizeof(*parts), err);
    qd_header_entry *entries = qd_arena_alloc(job->arena, count * MOST_TENSORS_PER_WEIGHT, sizeof(*entries), err);
    qd_value *root = qd_value_new_root(job->arena, err);
    if (!plan.tensors || !sources || !parts || !entries || !root)
        return qd_failure(err);
    for (size_t i = 0; i < count; i++) {
        sources[i] = (qd_weight_source){.store = call->service->store, .weight = job->checkpoint.weights[i]};
        QD_TRY(add_weight(&plan, job, &sources[i], err));
    }
    qsort(plan.tensors, plan.count, sizeof(*plan.tensors), compare_tensors);

    lay_out(&plan, entries, parts);
    qd_put_text(root, "format", "pt");
    QD_TRY(qd_value_check(root, err));
    qd_bytes header;
    QD_TRY(qd_write_safetensors_entries(&call->context, root, entries, plan.count, &header, err));
    return qd_stream_weights(call, "application/x-safetensors", header, parts, plan.count, err);
}

qd_status qd_export_compressed_tensors(qd_call *call, const char *session, const qd_checkpoint_export_args *args,
                                       bool merges, qd_error *err)
{
    export_job job = {.arena = call->context.arena,
                      .checkpoint = {.session = session},
                      .per_token = args->activations.value == ACTIVATIONS_PER_TOKEN};
    if (merges && args->file.value != FILE_CONFIG)
        return qd_fail(err, QD_INVALID, "file",
                       "must be config when a config.json is sent; ask for the model with GET");
    if (merges)
        QD_TRY(qd_read_model_config(job.arena, &call->body, &job.model, err));
    qd_lease *lease;
    qd_record *records;
    qd_weight *weights;
    QD_TRY(qd_lease_in_arena(job.arena, call->service->store, &lease, err));
    QD_TRY(qd_store_lease_records(lease, job.arena, QD_RECORD_WEIGHT, session, false, &records, &job.checkpoint.count,
                                  err));
    QD_TRY(qd_weight_decode_all(job.arena, records, job.checkpoint.count, &weights, err));
    job.checkpoint.weights = weights;
    for (size_t i = 0; i < job.checkpoint.count; i++)
        job.checkpoint.has_blocks |= qd_block_number(weights[i].name) != NULL;
    QD_TRY(qd_checkpoint_check(call, &job.checkpoint, &job.model, job.per_token, &job.scheme, err));
    if (args->file.value == FILE_MODEL)
        return send_model(call, &job, err);
    qd_value *config = qd_put_object(call->reply, "quantization_config");
    QD_TRY(put_config(config, &job, err));
    QD_TRY(qd_value_check(call->reply, err));
    return merges ? qd_send_merged_config(call, config, err) : QD_OK;
}
