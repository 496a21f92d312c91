/* The routes /quantize, /dequantize, /fake-quantize and its gradient, and /quantize-activation. */
#include "api/calibration/stored_range.h"
#include "api/early_range.h"
#include "api/params/scheme_args.h"
#include "api/routes/routes.h"
#include "core/schemes/scheme.h"

/* The five routes share this struct. The table of fields of each route names the members that it uses. */
typedef struct quantize_args {
    qd_tensor_arg input;
    qd_tensor_arg values;
    qd_tensor_arg gradients;
    qd_scheme_args scheme;
    qd_tensor_arg scale, zero_point, amax, min, max;
    qd_text_arg session, name;
    qd_bool_arg report;
    qd_bool_arg packed;
    qd_bool_arg signed_scales;
    qd_ints_arg shape;
    qd_bool_arg learnable;
    qd_bool_arg observe;
    qd_method_args settings;
} quantize_args;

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

/* Starts to find the input's extremes, unless the URL gives a range or names a calibrator. */
static qd_status begin_early_range(qd_call *call, const void *raw_args, const qd_tensors_arg *tensors, qd_error *err)
{
    (void)tensors;
    const quantize_args *args = raw_args;
    const qd_range range = stated_range(args);
    qd_scheme scheme;
    qd_error ignored;
    if (is_stated(&range) || args->session.given ||
        qd_scheme_from_args(&args->scheme, NULL, &scheme, &ignored) != QD_OK)
        return QD_OK;
    return qd_early_range_begin(call, &scheme, err);
}

static const qd_route_sink range_preview = {begin_early_range, qd_early_range_add};

/* Finds the scheme and the range for `args->input`, wherever they come from, and hands them to `use`. */
static qd_status with_range(qd_call *call, const quantize_args *args, qd_range_user use, qd_error *err)
{
    QD_TRY(check_observing(args, err));
    qd_range range = stated_range(args);
    if (!args->session.given) {
        if (args->name.given)
            return qd_fail(err, QD_INVALID, "name", "names a calibrator, so it needs session too");
        qd_scheme scheme;
        QD_TRY(qd_scheme_from_args(&args->scheme, NULL, &scheme, err));
        if (!is_stated(&range))
            qd_early_range_fill(call, &scheme, &range);
        return use(call, args, &scheme, &range, err);
    }
    if (is_stated(&range))
        return qd_fail(err, QD_INVALID, "session",
                       "is one source of range, and scale, amax, or min and max are others; give only one");

    const qd_calibrated request = {args->session.value, args->name.value, &args->scheme, &args->input.value, use, args};
    if (args->observe.value)
        return qd_with_observed_range(call, &request, &args->settings, err);
    return qd_with_calibrated_range(call, &request, err);
}

static qd_status quantize(qd_call *call, const void *raw_args, const qd_scheme *scheme, const qd_range *range,
                          qd_error *err)
{
    const quantize_args *args = raw_args;
    qd_report report;
    const qd_quantize_options options = {args->packed.value, args->report.value ? &report : NULL};
    qd_quantized quantized;
    QD_TRY(qd_quantize(&call->context, &args->input.value, scheme, range, &options, &quantized, err));
    qd_put_quantized(call->reply, &quantized);
    if (options.report)
        qd_put_report(call->reply, &report);
    return QD_OK;
}

/* Activations are seldom centred on 0, so signed integer codes are asymmetric by default here. That does not apply with
 * a calibrator, which has its own scheme, or under the pytorch_quantization convention, which is always symmetric. */
static qd_status quantize_activation(qd_call *call, const void *raw_args, const qd_scheme *scheme,
                                     const qd_range *range, qd_error *err)
{
    const quantize_args *args = raw_args;
    qd_scheme chosen = *scheme;
    if (!args->scheme.symmetric.given && !args->session.given && scheme->dtype.kind == QD_DTYPE_INT &&
        scheme->convention != QD_PYTORCH_QUANTIZATION)
        chosen.symmetric = false;
    return quantize(call, args, &chosen, range, err);
}

static qd_status fake_quantize(qd_call *call, const void *raw_args, const qd_scheme *scheme, const qd_range *range,
                               qd_error *err)
{
    const quantize_args *args = raw_args;
    qd_report report;
    qd_tensor output;
    QD_TRY(qd_fake_quantize(&call->context, &args->input.value, scheme, range, args->report.value ? &report : NULL,
                            &output, err));
    qd_put_tensor(call->reply, "output", &output);
    if (args->report.value)
        qd_put_report(call->reply, &report);
    return QD_OK;
}

static qd_status differentiate(qd_call *call, const void *raw_args, const qd_scheme *scheme, const qd_range *range,
                               qd_error *err)
{
    const quantize_args *args = raw_args;
    qd_gradients gradients;
    QD_TRY(qd_fake_quantize_gradient(&call->context, &args->input.value, &args->gradients.value, scheme, range,
                                     args->learnable.value, &gradients, err));
    qd_put_tensor(call->reply, "input_gradient", &gradients.input);
    if (args->learnable.value) {
        qd_put_tensor(call->reply, "scale_gradient", &gradients.scale);
        qd_put_tensor(call->reply, "zero_point_gradient", &gradients.zero_point);
    }
    return QD_OK;
}

/* The route's `variant` points to the qd_range_user that computes its result. */
static qd_status handle_input(qd_call *call, const void *raw_args, qd_error *err)
{
    return with_range(call, raw_args, *(const qd_range_user *)call->route->variant, err);
}

/* JSON can lose an empty tensor's shape: one of shape [0, 3] is written as []. When an empty reply of /quantize is sent
 * back, its scales may therefore no longer match its axis, and must not be checked against it. */
static bool has_lost_its_channels(const qd_call *call, const quantize_args *args, const qd_scheme *scheme)
{
    return call->body.format == QD_BODY_JSON && (scheme->axis_count > 0 || scheme->block_size > 0) &&
           qd_tensor_count(&args->values.value) == 0 && qd_tensor_count(&args->input.value) == 0;
}

static qd_status dequantize(qd_call *call, const void *raw_args, const qd_scheme *scheme, const qd_range *range,
                            qd_error *err)
{
    const quantize_args *args = raw_args;
    QD_TRY(qd_scheme_check_scaled(scheme, err));
    if (!is_stated(range))
        return qd_fail(err, QD_INVALID, "scale", "is missing; send the one that /quantize gave with these values");
    if (has_lost_its_channels(call, args, scheme)) {
        qd_put_tensor(call->reply, "output", &(qd_tensor){QD_F32, args->input.value.shape, args->values.value.data});
        return QD_OK;
    }

    qd_quantized quantized = {*scheme, args->input.value.shape, args->packed.value, args->values.value, {0}, {0}};
    if (range->scale && !range->amax && !range->min && !range->max) {
        quantized.scale = *range->scale;
        if (range->zero_point)
            quantized.zero_point = *range->zero_point;
    } else {
        QD_TRY(qd_derive_scale(&call->context, scheme, range, &quantized.scale, &quantized.zero_point, err));
    }
    qd_tensor output;
    QD_TRY(
        (args->signed_scales.value ? qd_dequantize_signed : qd_dequantize)(&call->context, &quantized, &output, err));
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
    const bool has_dtype =
        args.scheme.dtype.given || args.scheme.num_bits.given || args.scheme.is_unsigned.given || args.session.given;
    if (!has_dtype && !args.packed.value && names_its_dtype(element))
        args.scheme.dtype = (qd_text_arg){true, qd_element_name(element)};
    return with_range(call, &args, dequantize, err);
}

static const qd_field scheme_and_range_fields[] = {
    {QD_FIELD(quantize_args, scheme, GROUP), .fields = qd_scheme_fields},
    {QD_FIELD(quantize_args, scale, FLOATS), .help = "The scale of each group, used as it is."},
    {QD_FIELD(quantize_args, zero_point, FLOATS), .help = "The code of 0 in each group; it goes with scale."},
    {QD_FIELD(quantize_args, amax, FLOATS),
     .help = "The largest magnitude of each group, from which the scale follows."},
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
    {TENSOR_ROUTE("/quantize", quantize_fields), .summary = "Turn floats into codes", .handle = handle_input, PREVIEWED,
     .variant = &(const qd_range_user){quantize}},
    {TENSOR_ROUTE("/dequantize", dequantize_fields), .summary = "Turn codes back into floats",
     .flags = QD_ROUTE_TENSORS, .handle = handle_dequantize},
    {TENSOR_ROUTE("/fake-quantize", fake_quantize_fields), .summary = "Round floats to the values that codes can hold",
     .handle = handle_input, PREVIEWED, .variant = &(const qd_range_user){fake_quantize}},
    {TENSOR_ROUTE("/fake-quantize/gradient", gradient_fields),
     .summary = "The straight-through gradient of /fake-quantize", .handle = handle_input, .flags = QD_ROUTE_TENSORS,
     .variant = &(const qd_range_user){differentiate}},
    {TENSOR_ROUTE("/quantize-activation", quantize_fields), .summary = "Quantize, asymmetric unless told otherwise",
     .handle = handle_input, PREVIEWED, .variant = &(const qd_range_user){quantize_activation}},
    {0},
};
