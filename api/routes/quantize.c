/* The routes /quantize, /dequantize, /fake-quantize and its gradient, and /quantize-activation. */
#include "core/schemes/quantize.h"
#include "api/calibration/stored_range.h"
#include "api/early_range.h"
#include "api/params/scheme_args.h"
#include "api/routes/routes.h"
#include "core/schemes/range.h"

/* The five routes share this struct. The table of fields of each route names the members that it uses. */
typedef struct quantize_args {
    qd_tensor_arg input;
    qd_tensor_arg values;
    qd_tensor_arg gradients;
    qd_format_args format;
    qd_tensor_arg scale, global_scale, zero_point, amax, min, max;
    qd_tensor_arg threshold;
    qd_text_arg session, name;
    qd_bool_arg report;
    qd_bool_arg packed;
    qd_bool_arg signed_scales;
    qd_ints_arg shape;
    qd_bool_arg learnable;
    qd_bool_arg observe;
    qd_method_args settings;
    bool has_counted; /* The call is a retry, and its input has been observed already. */
} quantize_args;

/* Computes a route's result from a format and a range, and puts it in `call->reply`. */
typedef qd_status (*computation)(qd_call *call, const quantize_args *args, const qd_quant_format *format,
                                 const qd_range *range, qd_error *err);

static qd_status check_observing(const quantize_args *args, qd_error *err)
{
    if (args->observe.value && !args->session.given)
        return qd_fail(err, QD_INVALID, "observe", "feeds a calibrator; give its session, and perhaps its name");
    const qd_method_args *settings = &args->settings;
    const bool has_settings = settings->method.given || settings->percentile.given ||
                              settings->averaging_constant.given || settings->track_amax.given ||
                              settings->non_finite.given;
    if (has_settings && !args->observe.value)
        return qd_fail(err, QD_INVALID, "observe",
                       "method, percentile, averaging_constant, track_amax and non_finite set up the calibrator that "
                       "observe=true feeds; add that, or leave them out");
    return QD_OK;
}

static bool is_stated(const qd_range *range)
{
    return range->scale || range->zero_point || range->amax || range->min || range->max;
}

static qd_range stated_range(const quantize_args *args)
{
    return (qd_range){
        .scale = qd_tensor_if_given(&args->scale),
        .zero_point = qd_tensor_if_given(&args->zero_point),
        .amax = qd_tensor_if_given(&args->amax),
        .min = qd_tensor_if_given(&args->min),
        .max = qd_tensor_if_given(&args->max),
    };
}

/* The preview finds a range for each channel, or for each block of a plain dtype. */
static bool suits_early_range(const qd_quant_format *format)
{
    return !qd_format_has_tiles(format) && !qd_dtype_is_block_scaled(format->scheme.dtype);
}

/* Starts to find the input's extremes, unless the URL gives a range or names a calibrator. */
static qd_status begin_early_range(qd_call *call, const void *raw_args, const qd_tensors_arg *tensors, qd_error *err)
{
    (void)tensors;
    const quantize_args *args = raw_args;
    const qd_range range = stated_range(args);
    qd_quant_format format;
    qd_error ignored;
    if (is_stated(&range) || args->session.given || qd_format_from_args(&args->format, &format, &ignored) != QD_OK ||
        !suits_early_range(&format))
        return QD_OK;
    return qd_early_range_begin(call, &format.scheme, err);
}

static const qd_route_sink range_preview = {.begin = begin_early_range, .elements = qd_early_range_add};

static qd_status read_format(const quantize_args *args, qd_quant_format *out, qd_error *err)
{
    QD_TRY(qd_format_from_args(&args->format, out, err));
    if (!args->global_scale.given)
        return QD_OK;
    const qd_tensor *given = &args->global_scale.value;
    if (qd_tensor_count(given) != 1)
        return qd_fail(err, QD_INVALID, "global_scale", "has shape %s; send one number",
                       qd_shape_text(&given->shape).text);
    return qd_set_global_scale(out, *(const float *)given->data, err);
}

typedef struct calibrated_call {
    const quantize_args *args;
    computation compute;
    const qd_quant_format *format; /* NULL if the calibrator has the scheme. */
} calibrated_call;

static qd_status compute_calibrated(qd_call *call, const void *state, const qd_scheme *scheme, const qd_range *range,
                                    qd_error *err)
{
    const calibrated_call *pending = state;
    const qd_quant_format format = pending->format ? *pending->format : qd_format_of(scheme);
    return pending->compute(call, pending->args, &format, range, err);
}

/* False if the request names no dtype, or one that does not exist. */
static bool find_named_dtype(const quantize_args *args, qd_dtype *out)
{
    const qd_text_arg *name = &args->format.scheme.dtype;
    qd_error ignored;
    return name->given && qd_dtype_parse(name->value, out, &ignored) == QD_OK;
}

static bool asks_for_block_scales(const quantize_args *args)
{
    qd_dtype dtype;
    return args->global_scale.given || args->format.scaling_mode.given ||
           (find_named_dtype(args, &dtype) && qd_dtype_is_block_scaled(dtype));
}

/* For nvfp4 the calibrator only supplies the range for the global scale, so its scheme need not match the request's. */
static qd_status with_calibrator(qd_call *call, const quantize_args *args, computation compute, qd_error *err)
{
    calibrated_call pending = {args, compute, NULL};
    qd_quant_format format;
    if (asks_for_block_scales(args)) {
        QD_TRY(read_format(args, &format, err));
        if (!qd_dtype_has_global_scale(format.scheme.dtype))
            return qd_fail(
                err, QD_INVALID, "session",
                "has no scale for each block; of the block-scaled dtypes only nvfp4 takes one, for its global scale");
        pending.format = &format;
    }
    const qd_scheme_args *scheme = pending.format ? &(const qd_scheme_args){0} : &args->format.scheme;
    const qd_calibrated request = {args->session.value, args->name.value,   scheme,
                                   &args->input.value,  compute_calibrated, &pending};
    if (args->has_counted)
        return qd_with_recalled_range(call, &request, &args->settings, err);
    if (args->observe.value)
        return qd_with_observed_range(call, &request, &args->settings, err);
    return qd_with_calibrated_range(call, &request, err);
}

/* Finds the format and the range for `args->input`, wherever they come from, and hands them to `compute`. */
static qd_status with_range(qd_call *call, const quantize_args *args, computation compute, qd_error *err)
{
    QD_TRY(check_observing(args, err));
    qd_range range = stated_range(args);
    if (args->session.given && is_stated(&range))
        return qd_fail(err, QD_INVALID, "session",
                       "is one source of range, and scale, amax, or min and max are others; give only one");
    if (args->session.given)
        return with_calibrator(call, args, compute, err);
    if (args->name.given)
        return qd_fail(err, QD_INVALID, "name", "names a calibrator, so it needs session too");
    qd_quant_format format;
    QD_TRY(read_format(args, &format, err));
    if (!is_stated(&range) && suits_early_range(&format))
        qd_early_range_fill(call, &format.scheme, &range);
    return compute(call, args, &format, &range, err);
}

static qd_status quantize(qd_call *call, const quantize_args *args, const qd_quant_format *format,
                          const qd_range *range, qd_error *err)
{
    qd_report report;
    const qd_quantize_options options = {args->packed.value, args->report.value ? &report : NULL};
    qd_quantized quantized;
    qd_tensor global_scale;
    float *used = QD_TRY_NEW(qd_tensor_new(call->context.arena, QD_F32, &(qd_shape){0}, &global_scale, err));
    QD_TRY(qd_quantize_blocks(&call->context, &args->input.value, &format->scheme, &format->blocks, range, &options,
                              &quantized, used, err));
    qd_put_quantized(call->reply, &quantized, &format->blocks, &global_scale);
    if (options.report)
        qd_put_report(call->reply, &report);
    return QD_OK;
}

/* Activations are seldom centred on 0, so signed integer codes are asymmetric by default here. That does not apply with
 * a calibrator, which has its own scheme, or under the pytorch_quantization convention, which is always symmetric. */
static qd_status quantize_activation(qd_call *call, const quantize_args *args, const qd_quant_format *format,
                                     const qd_range *range, qd_error *err)
{
    qd_quant_format chosen = *format;
    if (!args->format.scheme.symmetric.given && !args->session.given && chosen.scheme.dtype.kind == QD_DTYPE_INT &&
        chosen.scheme.convention != QD_PYTORCH_QUANTIZATION)
        chosen.scheme.symmetric = false;
    return quantize(call, args, &chosen, range, err);
}

static qd_status fake_quantize(qd_call *call, const quantize_args *args, const qd_quant_format *format,
                               const qd_range *range, qd_error *err)
{
    qd_report report;
    qd_tensor output;
    QD_TRY(qd_fake_quantize_blocks(&call->context, &args->input.value, &format->scheme, &format->blocks, range,
                                   args->report.value ? &report : NULL, &output, err));
    qd_put_tensor(call->reply, "output", &output);
    if (args->report.value)
        qd_put_report(call->reply, &report);
    return QD_OK;
}

static qd_status differentiate(qd_call *call, const quantize_args *args, const qd_quant_format *format,
                               const qd_range *range, qd_error *err)
{
    qd_gradients gradients;
    const qd_quant_format typed = qd_format_for_input(&format->scheme, &format->blocks, args->input.value.element);
    QD_TRY(qd_format_gradient(&call->context, &args->input.value, &args->gradients.value, &typed, range,
                              args->learnable.value, &gradients, err));
    qd_put_tensor(call->reply, "input_gradient", &gradients.input);
    if (args->learnable.value) {
        qd_put_tensor(call->reply, "scale_gradient", &gradients.scale);
        qd_put_tensor(call->reply, "zero_point_gradient", &gradients.zero_point);
    }
    return QD_OK;
}

/* The route's `variant` points to its computation. */
static qd_status handle_input(qd_call *call, const void *raw_args, qd_error *err)
{
    return with_range(call, raw_args, *(const computation *)call->route->variant, err);
}

static qd_status recall_observation(qd_call *call, const void *raw_args, const char *session, qd_error *err)
{
    (void)session;
    quantize_args args = *(const quantize_args *)raw_args;
    args.has_counted = true;
    return handle_input(call, &args, err);
}

/* Quantizes to `binary` with the request's threshold, or with its calibrator's mean. */
static qd_status binarize(qd_call *call, const quantize_args *args, qd_error *err)
{
    const qd_range range = stated_range(args);
    const char *unread = "report";
    if (qd_range_first(&range, &unread) || args->report.value)
        return qd_fail(err, QD_INVALID, unread, "binary keeps only x > threshold, and has no scale; leave this out");
    if (args->threshold.given && (args->session.given || args->name.given))
        return qd_fail(err, QD_INVALID, "threshold",
                       "takes the place of a calibrator's mean; give it, or session and name");
    qd_quant_format format;
    QD_TRY(read_format(args, &format, err));

    const qd_tensor *input = &args->input.value;
    qd_tensor threshold = args->threshold.value;
    if (args->session.given)
        QD_TRY(qd_read_mean(call, args->session.value, args->name.value, &input->shape, &threshold, err));
    qd_quantized quantized = {.scheme = format.scheme, .shape = input->shape};
    QD_TRY(qd_binarize(&call->context, input, &threshold, &quantized.values, err));
    qd_put_quantized(call->reply, &quantized, &format.blocks, NULL);
    return QD_OK;
}

static qd_status handle_quantize(qd_call *call, const void *raw_args, qd_error *err)
{
    const quantize_args *args = raw_args;
    qd_dtype dtype;
    const bool is_binary = find_named_dtype(args, &dtype) && dtype.kind == QD_DTYPE_BINARY;
    if (args->threshold.given && !is_binary)
        return qd_fail(err, QD_INVALID, "threshold", "is read only by dtype=binary; add that, or to clip give amax");
    if (is_binary && (args->threshold.given || args->session.given))
        return binarize(call, args, err);
    return handle_input(call, args, err);
}

/* JSON can lose an empty tensor's shape: one of shape [0, 3] is written as []. When an empty reply of /quantize is sent
 * back, its scales may therefore no longer match its axis, and must not be checked against it. */
static bool has_lost_its_channels(const qd_call *call, const quantize_args *args, const qd_quant_format *format)
{
    const qd_scheme *scheme = &format->scheme;
    return call->body.format == QD_BODY_JSON &&
           (scheme->axis_count > 0 || scheme->block_size > 0 || qd_format_has_tiles(format)) &&
           qd_tensor_count(&args->values.value) == 0 && qd_tensor_count(&args->input.value) == 0;
}

static qd_status dequantize(qd_call *call, const quantize_args *args, const qd_quant_format *format,
                            const qd_range *range, qd_error *err)
{
    QD_TRY(qd_format_check_scaled(format, err));
    if (!is_stated(range))
        return qd_fail(err, QD_INVALID, "scale", "is missing; send the one that /quantize gave with these values");
    if (has_lost_its_channels(call, args, format)) {
        qd_put_tensor(call->reply, "output", &(qd_tensor){QD_F32, args->input.value.shape, args->values.value.data});
        return QD_OK;
    }

    qd_quantized quantized = {
        format->scheme, args->input.value.shape, args->packed.value, args->values.value, {0}, {0}};
    if (range->scale && !range->amax && !range->min && !range->max) {
        quantized.scale = *range->scale;
        if (range->zero_point)
            quantized.zero_point = *range->zero_point;
    } else {
        QD_TRY(qd_format_derive_scale(&call->context, format, range, &quantized.scale, &quantized.zero_point, err));
    }
    qd_tensor output;
    QD_TRY(qd_format_dequantize(&call->context, &quantized, &format->blocks, args->signed_scales.value, &output, err));
    qd_put_tensor(call->reply, "output", &output);
    return QD_OK;
}

static qd_status read_unpacked_shape(const quantize_args *args, qd_shape *out, qd_error *err)
{
    *out = args->values.value.shape;
    if (!args->shape.given)
        return args->packed.value
                   ? qd_fail(err, QD_INVALID, "shape", "is missing; packed values need the shape that /quantize gave")
                   : QD_OK;
    out->rank = args->shape.count;
    for (size_t i = 0; i < out->rank; i++)
        out->dims[i] = (size_t)args->shape.values[i];
    QD_TRY(qd_shape_check(out, "shape", err));
    const bool both_empty = qd_shape_count(out) == 0 && qd_tensor_count(&args->values.value) == 0;
    if (!args->packed.value && !both_empty && !qd_shape_equal(out, &args->values.value.shape))
        return qd_fail(err, QD_INVALID, "shape", "is %s, but values has shape %s; if they are packed, add packed=true",
                       qd_shape_text(out).text, qd_shape_text(&args->values.value.shape).text);
    return QD_OK;
}

static bool names_its_dtype(qd_element element)
{
    return element == QD_U8 || element == QD_I16 || element == QD_U16 || element == QD_F8_E4M3 || element == QD_F8_E5M2;
}

static qd_status handle_dequantize(qd_call *call, const void *raw_args, qd_error *err)
{
    /* `args.input` is given the shape of the tensor that the codes were made from, for with_range. It has no data. */
    quantize_args args = *(const quantize_args *)raw_args;
    QD_TRY(read_unpacked_shape(&args, &args.input.value.shape, err));
    /* Unpacked values already have this shape, unless they are empty and JSON has lost their dimensions. */
    if (!args.packed.value)
        args.values.value.shape = args.input.value.shape;

    const qd_element element = args.values.value.element;
    const bool has_dtype = args.format.scheme.dtype.given || args.format.scheme.num_bits.given ||
                           args.format.scheme.is_unsigned.given || args.session.given;
    if (!has_dtype && !args.packed.value && names_its_dtype(element))
        args.format.scheme.dtype = (qd_text_arg){true, qd_element_name(element)};
    return with_range(call, &args, dequantize, err);
}

static const qd_field scheme_and_range_fields[] = {
    {QD_FIELD(quantize_args, format, GROUP), .fields = qd_format_fields},
    {QD_FIELD(quantize_args, scale, FLOATS), .help = "The scale of each group, used as it is."},
    {QD_FIELD(quantize_args, global_scale, FLOATS),
     .help = "For nvfp4: the scale of the block scales, in the convention's own direction."},
    {QD_FIELD(quantize_args, zero_point, FLOATS), .help = "The code of 0 in each group; it goes with scale."},
    {QD_FIELD(quantize_args, amax, FLOATS), .help = "The largest magnitude of each group, from which the scale "
                                                    "follows. For nvfp4 it is one number, and gives the global scale."},
    {QD_FIELD(quantize_args, min, FLOATS), .help = "The lower end of each group's range; it goes with max."},
    {QD_FIELD(quantize_args, max, FLOATS), .help = "The upper end of each group's range; it goes with min."},
    {QD_FIELD(quantize_args, session, SESSION),
     .help = "Takes the range, and the default scheme, from a calibrator here."},
    {QD_FIELD(quantize_args, name, NAME), .fallback = "input", .help = "That calibrator's name."},
    {0},
};

static const qd_field input_fields[] = {
    {QD_FIELD(quantize_args, input, TENSOR), .required = true, .main = true, .help = "The tensor to quantize."},
    {.type = QD_FIELD_GROUP, .fields = scheme_and_range_fields},
    {0},
};

#define REPORT_FIELD QD_FIELD(quantize_args, report, BOOL), .help = "Adds a report of what was lost."

static const qd_field quantize_fields[] = {
    {.type = QD_FIELD_GROUP, .fields = input_fields},
    {REPORT_FIELD},
    {QD_FIELD(quantize_args, packed, BOOL), .help = "Packs 2- and 4-bit codes into bytes, as ONNX does."},
    {QD_FIELD(quantize_args, threshold, FLOATS),
     .help = "For dtype=binary: a bit is 1 above this. One number, or one for each index of the last axis. The default "
             "is 0, or with session the calibrator's mean."},
    {0},
};

static const qd_field dequantize_fields[] = {
    {QD_FIELD(quantize_args, values, CODES), .required = true, .main = true, .help = "The codes."},
    {.type = QD_FIELD_GROUP, .fields = scheme_and_range_fields},
    {QD_FIELD(quantize_args, packed, BOOL), .help = "The values are bytes of packed 2- or 4-bit codes."},
    {QD_FIELD(quantize_args, shape, INTS), .min = 0, .max = INT64_MAX,
     .help = "The shape that packed codes unpack to."},
    {QD_FIELD(quantize_args, signed_scales, BOOL), .help = "Scales may be negative, as a solved weight's are."},
    {.name = "report",
     .type = QD_FIELD_IGNORED,
     .help = "Ignored, so that any reply of /quantize can be sent as it is."},
    {0},
};

static const qd_field fake_quantize_fields[] = {
    {.type = QD_FIELD_GROUP, .fields = input_fields},
    {REPORT_FIELD},
    {QD_FIELD(quantize_args, observe, BOOL), .help = "First feeds the input to the calibrator, making it if need be."},
    {QD_FIELD(quantize_args, settings, GROUP), .fields = qd_method_fields},
    {0},
};

static const qd_field gradient_fields[] = {
    {.type = QD_FIELD_GROUP, .fields = input_fields},
    {QD_FIELD(quantize_args, gradients, TENSOR), .required = true,
     .help = "The gradient of the output, shaped like input."},
    {QD_FIELD(quantize_args, learnable, BOOL), .help = "Adds the gradients of scale and zero_point."},
    {0},
};

#define TENSOR_ROUTE(route_path, route_fields)                                                                         \
    .methods = QD_POST | QD_PUT, .path = (route_path), .fields = (route_fields), .args_size = sizeof(quantize_args)
#define PREVIEWED .flags = QD_ROUTE_TENSORS | QD_ROUTE_PREVIEWS, .sink = &range_preview

const qd_route qd_quantize_routes[] = {
    {TENSOR_ROUTE("/quantize", quantize_fields), .access = QD_READS_SESSION, .summary = "Turn floats into codes",
     .handle = handle_quantize, PREVIEWED, .variant = &(const computation){quantize}},
    {TENSOR_ROUTE("/dequantize", dequantize_fields), .access = QD_READS_SESSION,
     .summary = "Turn codes back into floats", .flags = QD_ROUTE_TENSORS, .handle = handle_dequantize},
    {TENSOR_ROUTE("/fake-quantize", fake_quantize_fields), .access = QD_WRITES_IF_OBSERVING,
     .summary = "Round floats to the values that codes can hold", .handle = handle_input, .recall = recall_observation,
     PREVIEWED, .variant = &(const computation){fake_quantize}},
    {TENSOR_ROUTE("/fake-quantize/gradient", gradient_fields), .access = QD_READS_SESSION,
     .summary = "The straight-through gradient of /fake-quantize", .handle = handle_input, .flags = QD_ROUTE_TENSORS,
     .variant = &(const computation){differentiate}},
    {TENSOR_ROUTE("/quantize-activation", quantize_fields), .access = QD_READS_SESSION,
     .summary = "Quantize, asymmetric unless told otherwise", .handle = handle_quantize, PREVIEWED,
     .variant = &(const computation){quantize_activation}},
    {0},
};
