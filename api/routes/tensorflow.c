/* /tf/: the functions of `tf.quantization`, under TensorFlow's own argument names and defaults. */
#include "core/dialects/tensorflow.h"
#include "api/routes/routes.h"

/* Each of the first three lists is in the order of its enum in core/dialects/tensorflow.h. */
static const char *const type_names[] = {"quint8", "qint8", "quint16", "qint16", "qint32", NULL};
static const char *const mode_names[] = {"MIN_COMBINED", "MIN_FIRST", "SCALED", NULL};
static const char *const round_mode_names[] = {"HALF_AWAY_FROM_ZERO", "HALF_TO_EVEN", NULL};

enum { OUTPUT_FLOAT32, OUTPUT_BFLOAT16 };
static const char *const output_names[] = {"float32", "bfloat16", NULL};

#define NAME_FIELD .name = "name", .type = QD_FIELD_IGNORED, .help = "TensorFlow's name for the operation; ignored."

/* Finds the TensorFlow type of `codes`: the argument `T` if it was given, or else the type that matches the element
 * type of a binary body. */
static qd_status type_of_codes(const qd_int_arg *type, const qd_tensor *codes, qd_tf_type *out, qd_error *err)
{
    *out = (qd_tf_type)type->value;
    if (type->given || qd_tf_type_of(codes->element, out))
        return QD_OK;
    return qd_fail(err, QD_INVALID, "T",
                   "is missing, and the body does not tell the type of its codes; name the type, such as quint8, or "
                   "send a binary body of uint8, int8, uint16, int16 or int32");
}

static void put_codes_and_range(qd_value *reply, const qd_tf_ranged *output)
{
    qd_put_tensor(reply, "output", &output->values);
    qd_put_tensor(reply, "output_min", &output->min);
    qd_put_tensor(reply, "output_max", &output->max);
}

/* quantize and dequantize, which share one struct. */

typedef struct range_args {
    qd_tensor_arg input, min_range, max_range;
    qd_int_arg T, mode, axis, round_mode, dtype;
    qd_bool_arg narrow_range;
    qd_number_arg ensure_minimum_range;
} range_args;

static const qd_field range_fields[] = {
    {QD_FIELD(range_args, min_range, FLOATS), .required = true,
     .help = "The low end of the range: a number, or with `axis` one for each index along it."},
    {QD_FIELD(range_args, max_range, FLOATS), .required = true, .help = "The high end, shaped like `min_range`."},
    {QD_FIELD(range_args, mode, CHOICE), .choices = mode_names, .exact_case = true, .fallback = "MIN_COMBINED",
     .help = "How the range is laid over the codes."},
    {QD_FIELD(range_args, narrow_range, BOOL), .fallback = "false",
     .help = "Leaves the lowest code unused; only SCALED heeds it."},
    {QD_FIELD(range_args, axis, INT),
     .help = "The dimension that has a range for each index; negative counts from the end."},
    {NAME_FIELD},
    {0},
};

static qd_tf_scheme scheme_from(const range_args *args)
{
    return (qd_tf_scheme){
        .type = (qd_tf_type)args->T.value,
        .mode = (qd_tf_mode)args->mode.value,
        .round_mode = (qd_tf_round_mode)args->round_mode.value,
        .ensure_minimum_range = (float)args->ensure_minimum_range.value,
        .to_bfloat16 = args->dtype.value == OUTPUT_BFLOAT16,
        .narrow_range = args->narrow_range.value,
        .has_axis = args->axis.given,
        .axis = args->axis.value,
    };
}

static const qd_field quantize_fields[] = {
    {QD_FIELD(range_args, input, TENSOR), .required = true, .main = true, .help = "The numbers to quantize."},
    {QD_FIELD(range_args, T, CHOICE), .choices = type_names, .exact_case = true, .required = true,
     .help = "The type of the codes."},
    {.type = QD_FIELD_GROUP, .fields = range_fields},
    {QD_FIELD(range_args, round_mode, CHOICE), .choices = round_mode_names, .exact_case = true,
     .fallback = "HALF_AWAY_FROM_ZERO", .help = "Where a tie goes; HALF_TO_EVEN needs the mode SCALED."},
    {QD_FIELD(range_args, ensure_minimum_range, FLOAT), .fallback = "0.01",
     .help = "The least width of the range, as a share of the greatest of 1 and its ends' magnitudes."},
    {0},
};

static qd_status handle_quantize(qd_call *call, const void *arguments, qd_error *err)
{
    const range_args *args = arguments;
    const qd_tf_scheme scheme = scheme_from(args);
    const qd_tf_ranged input = {args->input.value, args->min_range.value, args->max_range.value};
    qd_tf_ranged output;
    QD_TRY(qd_tf_quantize(&call->context, &input, &scheme, &output, err));
    put_codes_and_range(call->reply, &output);
    return QD_OK;
}

static const qd_field dequantize_fields[] = {
    {QD_FIELD(range_args, input, CODES), .required = true, .main = true, .help = "The codes."},
    {QD_FIELD(range_args, T, CHOICE), .choices = type_names, .exact_case = true,
     .help = "The type of the codes; if absent, the one that a binary body holds them in."},
    {.type = QD_FIELD_GROUP, .fields = range_fields},
    {QD_FIELD(range_args, dtype, CHOICE), .choices = output_names, .exact_case = true, .fallback = "float32",
     .help = "The precision of the output, which is sent as float32; bfloat16 needs the mode MIN_COMBINED."},
    {0},
};

static qd_status handle_dequantize(qd_call *call, const void *arguments, qd_error *err)
{
    const range_args *args = arguments;
    qd_tf_scheme scheme = scheme_from(args);
    QD_TRY(type_of_codes(&args->T, &args->input.value, &scheme.type, err));

    const qd_tf_ranged input = {args->input.value, args->min_range.value, args->max_range.value};
    qd_tensor output;
    QD_TRY(qd_tf_dequantize(&call->context, &input, &scheme, &output, err));
    qd_put_tensor(call->reply, "output", &output);
    return QD_OK;
}

/* quantized_concat */

typedef struct concat_args {
    qd_int_arg concat_dim;
    qd_tensors_arg values, input_mins, input_maxes;
    qd_int_arg T;
} concat_args;

static const qd_field concat_fields[] = {
    {QD_FIELD(concat_args, concat_dim, INT), .required = true, .help = "The dimension to join along, from 0."},
    {QD_FIELD(concat_args, values, CODES_LIST), .required = true, .main = true,
     .help = "Two or more tensors of codes; in a binary body, `values.0`, `values.1` and so on."},
    {QD_FIELD(concat_args, input_mins, FLOATS_LIST), .required = true, .help = "The low end of each tensor's range."},
    {QD_FIELD(concat_args, input_maxes, FLOATS_LIST), .required = true, .help = "The high end of each tensor's range."},
    {QD_FIELD(concat_args, T, CHOICE), .choices = type_names, .exact_case = true,
     .help = "The type of the codes, quint8 or qint32; if absent, the one that a binary body holds them in."},
    {NAME_FIELD},
    {0},
};

static qd_status check_one_each(const qd_tensors_arg *bounds, const char *field, size_t count, qd_error *err)
{
    if (bounds->count == count)
        return QD_OK;
    return qd_fail(err, QD_INVALID, field, "has %zu entries, but values has %zu; send one number for each tensor",
                   bounds->count, count);
}

static qd_status type_of_pieces(const concat_args *args, qd_tf_type *out, qd_error *err)
{
    *out = (qd_tf_type)args->T.value;
    for (size_t i = 0; i < args->values.count; i++) {
        const qd_element first = args->values.items[0].tensor.element;
        const qd_tensor *piece = &args->values.items[i].tensor;
        if (!args->T.given && piece->element != first)
            return qd_fail(err, QD_INVALID, "values", "holds both %s and %s; send one type, or name it with T",
                           qd_element_name(first), qd_element_name(piece->element));
        QD_TRY(type_of_codes(&args->T, piece, out, err));
    }
    return QD_OK;
}

static qd_status handle_concat(qd_call *call, const void *arguments, qd_error *err)
{
    const concat_args *args = arguments;
    const size_t count = args->values.count;
    QD_TRY(check_one_each(&args->input_mins, "input_mins", count, err));
    QD_TRY(check_one_each(&args->input_maxes, "input_maxes", count, err));
    qd_tf_type type;
    QD_TRY(type_of_pieces(args, &type, err));

    qd_tf_ranged *pieces = QD_TRY_NEW(qd_arena_alloc(call->context.arena, count, sizeof *pieces, err));
    for (size_t i = 0; i < count; i++)
        pieces[i] = (qd_tf_ranged){args->values.items[i].tensor, args->input_mins.items[i].tensor,
                                   args->input_maxes.items[i].tensor};
    qd_tf_ranged output;
    QD_TRY(qd_tf_quantized_concat(&call->context, pieces, count, type, args->concat_dim.value, &output, err));
    put_codes_and_range(call->reply, &output);
    return QD_OK;
}

/* The three fake_quant functions and their gradients, which share one struct. */

typedef struct fake_args {
    qd_tensor_arg gradients, inputs, min, max;
    qd_int_arg num_bits;
    qd_bool_arg narrow_range;
} fake_args;

#define GROUP_OF(list) .name = #list, .type = QD_FIELD_GROUP, .fields = (list)
#define GRADIENTS_FIELD                                                                                                \
    QD_FIELD(fake_args, gradients, TENSOR), .required = true,                                                          \
                                            .help = "The gradient of the forward output, shaped like `inputs`."

static const qd_field fake_fields[] = {
    {QD_FIELD(fake_args, inputs, TENSOR), .required = true, .main = true, .help = "The numbers to round."},
    {QD_FIELD(fake_args, num_bits, INT), .min = 2, .max = 16, .fallback = "8", .help = "The width of a code."},
    {QD_FIELD(fake_args, narrow_range, BOOL), .fallback = "false", .help = "Leaves the lowest code unused."},
    {NAME_FIELD},
    {0},
};

static const qd_field args_fields[] = {
    {GROUP_OF(fake_fields)},
    {QD_FIELD(fake_args, min, FLOATS), .fallback = "-6", .help = "The low end of the range, a number below `max`."},
    {QD_FIELD(fake_args, max, FLOATS), .fallback = "6", .help = "The high end of the range, a number."},
    {0},
};

static const qd_field vars_fields[] = {
    {GROUP_OF(fake_fields)},
    {QD_FIELD(fake_args, min, FLOATS), .required = true, .help = "The low end of the range, a number."},
    {QD_FIELD(fake_args, max, FLOATS), .required = true, .help = "The high end of the range, a number."},
    {0},
};

static const qd_field per_channel_fields[] = {
    {GROUP_OF(fake_fields)},
    {QD_FIELD(fake_args, min, FLOATS), .required = true,
     .help = "The low end of the range for each index along the last dimension."},
    {QD_FIELD(fake_args, max, FLOATS), .required = true, .help = "The high ends, shaped like `min`."},
    {0},
};

static const qd_field args_gradient_fields[] = {{GRADIENTS_FIELD}, {GROUP_OF(args_fields)}, {0}};
static const qd_field vars_gradient_fields[] = {{GRADIENTS_FIELD}, {GROUP_OF(vars_fields)}, {0}};
static const qd_field per_channel_gradient_fields[] = {{GRADIENTS_FIELD}, {GROUP_OF(per_channel_fields)}, {0}};

/* The route's `variant` points to its qd_tf_fake_kind. Only a gradient's route takes, and requires, `gradients`. */
static qd_status handle_fake(qd_call *call, const void *arguments, qd_error *err)
{
    const fake_args *args = arguments;
    const qd_tf_fake_kind *kind = call->route->variant;
    const qd_tf_fake_scheme scheme = {*kind, (int)args->num_bits.value, args->narrow_range.value};
    const qd_tf_ranged inputs = {args->inputs.value, args->min.value, args->max.value};
    if (!args->gradients.given) {
        qd_tensor output;
        QD_TRY(qd_tf_fake_quant(&call->context, &inputs, &scheme, &output, err));
        qd_put_tensor(call->reply, "output", &output);
        return QD_OK;
    }
    qd_tf_ranged backprops;
    QD_TRY(qd_tf_fake_quant_gradient(&call->context, &args->gradients.value, &inputs, &scheme, &backprops, err));
    if (scheme.kind == QD_TF_ARGS) {
        qd_put_tensor(call->reply, "backprops", &backprops.values);
        return QD_OK;
    }
    qd_put_tensor(call->reply, "backprops_wrt_input", &backprops.values);
    qd_put_tensor(call->reply, "backprop_wrt_min", &backprops.min);
    qd_put_tensor(call->reply, "backprop_wrt_max", &backprops.max);
    return QD_OK;
}

static const qd_tf_fake_kind args_kind = QD_TF_ARGS, vars_kind = QD_TF_VARS, per_channel_kind = QD_TF_VARS_PER_CHANNEL;

#define FUNCTION(function, field_list, args_type, handler)                                                             \
    .methods = QD_POST | QD_PUT, .path = "/tf/" function, .access = QD_READS_NOTHING, .flags = QD_ROUTE_TENSORS,       \
    .fields = (field_list), .args_size = sizeof(args_type), .handle = (handler)

const qd_route qd_tensorflow_routes[] = {
    {FUNCTION("quantize", quantize_fields, range_args, handle_quantize),
     .summary = "Turn numbers into codes, as TensorFlow does"},
    {FUNCTION("dequantize", dequantize_fields, range_args, handle_dequantize),
     .summary = "Turn codes into numbers, as TensorFlow does"},
    {FUNCTION("quantized_concat", concat_fields, concat_args, handle_concat),
     .summary = "Join tensors of codes under one range, as TensorFlow does"},
    {FUNCTION("fake_quant_with_min_max_args", args_fields, fake_args, handle_fake), .variant = &args_kind,
     .summary = "Round to the levels of a fixed range, as TensorFlow does"},
    {FUNCTION("fake_quant_with_min_max_args_gradient", args_gradient_fields, fake_args, handle_fake),
     .variant = &args_kind, .summary = "The gradient of fake_quant_with_min_max_args"},
    {FUNCTION("fake_quant_with_min_max_vars", vars_fields, fake_args, handle_fake), .variant = &vars_kind,
     .summary = "Round to the levels of a trainable range, as TensorFlow does"},
    {FUNCTION("fake_quant_with_min_max_vars_gradient", vars_gradient_fields, fake_args, handle_fake),
     .variant = &vars_kind, .summary = "The gradients of fake_quant_with_min_max_vars"},
    {FUNCTION("fake_quant_with_min_max_vars_per_channel", per_channel_fields, fake_args, handle_fake),
     .variant = &per_channel_kind, .summary = "Round to the levels of each channel's range, as TensorFlow does"},
    {FUNCTION("fake_quant_with_min_max_vars_per_channel_gradient", per_channel_gradient_fields, fake_args, handle_fake),
     .variant = &per_channel_kind, .summary = "The gradients of fake_quant_with_min_max_vars_per_channel"},
    {0},
};
