/* The route /linear, which multiplies activations by a stored weight and adds a bias. */
#include "api/weights/linear.h"
#include "api/routes/routes.h"
#include "core/convert.h"
#include "core/kernels/kernels.h"

typedef struct linear_args {
    qd_text_arg session;
    qd_text_arg weights;
    qd_tensor_arg input;
    qd_tensor_arg bias;
    qd_int_arg activations;
} linear_args;

static const char *const activation_modes[] = {[QD_ACTIVATIONS_DYNAMIC] = "dynamic",
                                               [QD_ACTIVATIONS_PER_TOKEN] = "per_token",
                                               [QD_ACTIVATIONS_FLOAT] = "float",
                                               NULL};

static qd_shape output_shape(const qd_shape *input, const qd_weight *weight)
{
    qd_shape shape = *input;
    shape.dims[shape.rank - 1] = weight->shape.dims[0];
    return shape;
}

static qd_status check_shapes(const qd_call *call, const qd_weight *weight, qd_error *err)
{
    const linear_args *args = call->args;
    const qd_shape *input = &args->input.value.shape, *bias = &args->bias.value.shape;
    const qd_label weight_text = qd_shape_text(&weight->shape);
    if (weight->shape.rank != 2 || qd_shape_count(&weight->shape) == 0)
        return qd_fail(err, QD_INVALID, "weights", "'%s' has the shape %s; name a matrix, [out, in]", weight->name,
                       weight_text.text);
    if (input->rank == 0 || input->dims[input->rank - 1] != weight->shape.dims[1])
        return qd_fail(err, QD_INVALID, "input", "has the shape %s, and '%s' has %s; send [..., %zu]",
                       qd_shape_text(input).text, weight->name, weight_text.text, weight->shape.dims[1]);
    if (args->bias.given && (bias->rank != 1 || bias->dims[0] != weight->shape.dims[0]))
        return qd_fail(err, QD_INVALID, "bias", "has the shape %s, and '%s' has %s; send [%zu]",
                       qd_shape_text(bias).text, weight->name, weight_text.text, weight->shape.dims[0]);

    const qd_shape output = output_shape(input, weight);
    QD_TRY(qd_shape_check(&output, "input", err));
    if (qd_shape_count(&output) > call->service->limits.max_body / sizeof(float))
        return qd_fail(
            err, QD_TOO_LARGE, "input",
            "would give an output of %s, which is over the %zu bytes of --max-body; send fewer rows at a time",
            qd_shape_text(&output).text, call->service->limits.max_body);
    return QD_OK;
}

static void add_bias(size_t rows, size_t columns, const float *restrict bias, float *restrict output)
{
    for (size_t row = 0; row < rows; row++)
        for (size_t column = 0; column < columns; column++)
            output[row * columns + column] += bias[column];
}

static qd_status apply_layer(const linear_args *args, const qd_operand *operand, float *output, qd_error *err)
{
    const size_t columns = operand->source.weight.shape.dims[0], depth = operand->source.weight.shape.dims[1];
    const size_t rows = qd_tensor_count(&args->input.value) / depth;
    if (rows == 0)
        return QD_OK;
    const qd_tensor matrix = {QD_F32, {2, {rows, depth}}, args->input.value.data};
    QD_TRY(qd_operand_multiply(operand, &matrix, output, err));
    if (args->bias.given)
        add_bias(rows, columns, args->bias.value.data, output);
    if (!operand->context->kernels->all_finite(rows * columns, output))
        return qd_fail(err, QD_NOT_FINITE, "output", "is not finite in float32; scale the input or the weights down");
    return QD_OK;
}

static qd_status handle_linear(qd_call *call, const void *arguments, qd_error *err)
{
    const linear_args *args = arguments;
    QD_TRY(qd_tensor_check_finite(&call->context, &args->input.value, "input", err));
    if (args->bias.given)
        QD_TRY(qd_tensor_check_finite(&call->context, &args->bias.value, "bias", err));

    qd_operand operand;
    QD_TRY(qd_operand_get(call, args->session.value, args->weights.value, (qd_activation_mode)args->activations.value,
                          check_shapes, &operand, err));

    const qd_shape shape = output_shape(&args->input.value.shape, &operand.source.weight);
    qd_tensor output;
    float *values = qd_tensor_new(call->context.arena, QD_F32, &shape, &output, err);
    if (!values)
        return qd_failure(err);
    QD_TRY(apply_layer(args, &operand, values, err));
    qd_put_tensor(call->reply, "output", &output);
    qd_put_text(call->reply, "activations", activation_modes[operand.mode]);
    return QD_OK;
}

static const qd_field linear_fields[] = {
    {QD_FIELD(linear_args, session, SESSION), .required = true, .help = "The session that holds the weight."},
    {QD_FIELD(linear_args, weights, NAME), .required = true, .help = "The name of a stored weight of [out, in]."},
    {QD_FIELD(linear_args, input, FLOATS), .required = true, .main = true, .help = "The activations, [..., in]."},
    {QD_FIELD(linear_args, bias, FLOATS), .help = "A vector of [out], added to each row of the product."},
    {QD_FIELD(linear_args, activations, CHOICE), .choices = activation_modes, .fallback = "dynamic",
     .help = "On int8 weights, dynamic quantizes the input with one scale, and per_token with one for each row; float, "
             "and any other weight, leaves it as it is."},
    {0},
};

const qd_route qd_linear_routes[] = {
    {.methods = QD_POST | QD_PUT,
     .path = "/linear",
     .summary = "Multiply activations by a stored weight",
     .flags = QD_ROUTE_TENSORS | QD_ROUTE_ALWAYS_HEAVY,
     .fields = linear_fields,
     .args_size = sizeof(linear_args),
     .handle = handle_linear},
    {0},
};
