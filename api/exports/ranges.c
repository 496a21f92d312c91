#include "api/exports/ranges.h"

#include <inttypes.h>
#include <stdio.h>

#define FLOAT16_OVERFLOW 65520.0F /* The least magnitude that rounds to infinity. */

static float first_of(const qd_tensor *tensor)
{
    return *(const float *)tensor->data;
}

static qd_status check_per_tensor(const qd_calibrator_record *item, const char *format, qd_error *err)
{
    if (item->stored.settings.scheme.axis_count == 0)
        return QD_OK;
    return qd_fail(err, QD_CONFLICT, NULL,
                   "calibrator '%s' has an axis, and %s holds one range per tensor; leave it out with exclude",
                   item->name, format);
}

static void put_numpy_array(qd_value *object, const char *name, const char *dtype, float value)
{
    qd_value *array = qd_put_object(object, name);
    qd_put_text(array, "CLS", "numpy.array");
    qd_put_text(array, "dtype", dtype);
    qd_put_float(qd_put_array(array, "data"), NULL, value);
}

qd_status qd_export_onnxruntime(qd_call *call, const qd_calibrator_list *list, const qd_chosen_range *ranges,
                                const qd_calibrator_list *left_out, const char *model_dtype, qd_error *err)
{
    qd_put_text(call->reply, "CLS", "TensorsData");
    qd_value *method = qd_put_object(call->reply, "calibration_method");
    qd_put_text(method, "CLS", "CalibrationMethod");
    /* ONNX Runtime wants this to equal the calibrate_method that it is called with, and MinMax is the only method
     * under which it reads plain ranges. So it is written whichever method chose them. */
    qd_put_text(method, "value", "CalibrationMethod.MinMax");

    qd_value *data = qd_put_object(call->reply, "data");
    for (size_t i = 0; i < list->count; i++) {
        const qd_calibrator_record *item = &list->items[i];
        QD_TRY(check_per_tensor(item, "onnxruntime", err));
        if (strcmp(model_dtype, "float16") == 0 && first_of(&ranges[i].amax) >= FLOAT16_OVERFLOW)
            return qd_fail(err, QD_CONFLICT, "model_dtype",
                           "calibrator '%s' reaches %g, which float16 cannot hold; leave it out with exclude",
                           item->name, (double)first_of(&ranges[i].amax));
        qd_value *entry = qd_put_object(data, item->name);
        qd_put_text(entry, "CLS", "TensorData");
        put_numpy_array(entry, "lowest", model_dtype, first_of(&ranges[i].min));
        put_numpy_array(entry, "highest", model_dtype, first_of(&ranges[i].max));
    }
    /* ONNX Runtime fails on a tensor without a range unless the nodes around it are excluded. It ignores this member,
     * from which its caller can find those nodes. */
    qd_value *names = left_out->count > 0 ? qd_put_array(call->reply, "left_out") : NULL;
    for (size_t i = 0; i < left_out->count; i++)
        qd_put_text(names, NULL, left_out->items[i].name);
    return QD_OK;
}

static qd_status append_tensorrt_line(qd_buffer *text, const qd_calibrator_record *item, float amax, qd_error *err)
{
    const char *name = item->name;
    QD_TRY(check_per_tensor(item, "tensorrt", err));
    if (strpbrk(name, "\r\n") || strstr(name, ": "))
        return qd_fail(err, QD_CONFLICT, NULL,
                       "calibrator '%s' has a line break, or a colon and a space, in its name, which tensorrt cannot "
                       "escape; rename the tensor, or leave it out with exclude",
                       name);
    const float scale = amax / 127;
    char line[QD_MAX_NAME_BYTES + sizeof ": 01234567\n"];
    snprintf(line, sizeof line, "%s: %08" PRIx32 "\n", name, qd_float_bits(scale > 0 ? scale : 1));
    return qd_buffer_append(text, line, strlen(line), err);
}

qd_status qd_export_tensorrt(qd_call *call, const qd_calibrator_list *list, const qd_chosen_range *ranges,
                             int64_t version, qd_error *err)
{
    qd_arena *arena = call->context.arena;
    qd_buffer text = {.arena = arena};
    const char *header = QD_TRY_NEW(qd_arena_format(arena, err, "TRT-%" PRId64 "-EntropyCalibration2\n", version));
    QD_TRY(qd_buffer_append(&text, header, strlen(header), err));
    for (size_t i = 0; i < list->count; i++)
        QD_TRY(append_tensorrt_line(&text, &list->items[i], first_of(&ranges[i].amax), err));
    return qd_call_send_bytes(call, "text/plain; charset=utf-8", qd_buffer_bytes(&text), err);
}

/* The shape that pytorch-quantization gives its own `_amax`: the batch's rank with 1 in every dimension but the
 * channels', or a scalar for a single range. */
static qd_shape quantizer_shape(const qd_stored_calibrator *stored)
{
    const qd_summary *summary = &stored->summary;
    const qd_scheme *scheme = &stored->settings.scheme;
    qd_shape shape = {.rank = qd_summary_groups(summary) > 1 ? summary->rank : 0};
    for (size_t dimension = 0, next = 0; dimension < shape.rank; dimension++) {
        bool kept = false;
        for (size_t i = 0; i < scheme->axis_count; i++)
            kept |= scheme->axes[i] == (int)dimension || scheme->axes[i] == (int)dimension - (int)shape.rank;
        shape.dims[dimension] = kept ? summary->channels.dims[next++] : 1;
    }
    return shape;
}

qd_status qd_export_pytorch_quantization(qd_call *call, const qd_calibrator_list *list, const qd_chosen_range *ranges,
                                         qd_error *err)
{
    for (size_t i = 0; i < list->count; i++) {
        const qd_calibrator_record *item = &list->items[i];
        const char *name = QD_TRY_NEW(qd_arena_format(call->context.arena, err, "%s._amax", item->name));
        qd_put_tensor(call->reply, name, &(qd_tensor){QD_F32, quantizer_shape(&item->stored), ranges[i].amax.data});
    }
    return qd_call_encode_as(call, QD_REPLY_SAFETENSORS, err);
}
