/* The route /linear, which multiplies activations by a stored weight and adds a bias. */
#include "api/routes/routes.h"
#include "api/weights/cache.h"
#include "api/weights/reader.h"
#include "core/convert.h"
#include "core/kernels/kernels.h"
#include "core/kernels/matmul.h"
#include "core/weights/blas.h"
#include "core/weights/int8_matmul.h"

/* The size of the bands of whole rows in which a weight is unpacked and multiplied. The float product always works in
 * bands, and the integer product does if the cache has no room for the weight. */
enum { BAND_BYTES = 4 << 20 };

typedef enum activation_mode { ACTIVATIONS_DYNAMIC, ACTIVATIONS_PER_TOKEN, ACTIVATIONS_FLOAT } activation_mode;
static const char *const activation_modes[] = {"dynamic", "per_token", "float", NULL};

typedef struct linear_args {
    qd_text_arg session;
    qd_text_arg weights;
    qd_tensor_arg input;
    qd_tensor_arg bias;
    qd_int_arg activations;
} linear_args;

/* A weight, prepared for the integer product or for the float product. */
typedef struct prepared_weight {
    const qd_call *call;
    qd_weight_source source;
    /* The mode that was asked for, or ACTIVATIONS_FLOAT if the integer product cannot use this weight. */
    activation_mode mode;
    /* The weight packed for the integer product. NULL for the float product, or if the cache had no room. */
    const qd_panels *panels;
} prepared_weight;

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

/* The integer product needs int8 codes whose scale does not change along a row. */
static bool takes_integers(const qd_weight *weight)
{
    const qd_scheme *scheme = &weight->format.scheme;
    if (weight->kept || scheme->dtype.kind != QD_DTYPE_INT || scheme->dtype.bits != 8 || scheme->block_size != 0 ||
        qd_format_has_tiles(&weight->format))
        return false;
    return scheme->axis_count == 0 || (scheme->axis_count == 1 && (scheme->axes[0] == 0 || scheme->axes[0] == -2));
}

/* Reads the rows of an int8 weight in order. */
typedef struct row_reader {
    qd_cursor *codes, *scales, *zero_points;
    bool per_tensor;
    size_t rows_read;
    float scale;
    int8_t zero_point;
} row_reader;

static qd_status open_rows(const qd_context *context, const qd_weight_source *source, row_reader *out, qd_error *err)
{
    *out = (row_reader){.per_tensor = source->weight.format.scheme.axis_count == 0};
    QD_TRY(qd_cursor_open(context, source, QD_VIEW_CODES, &out->codes, err));
    QD_TRY(qd_cursor_open(context, source, QD_VIEW_SCALES, &out->scales, err));
    return qd_cursor_open(context, source, QD_VIEW_ZERO_POINTS, &out->zero_points, err);
}

static qd_status read_panels(row_reader *reader, qd_panels *panels, qd_error *err)
{
    for (size_t column = 0; column < panels->columns; column++, reader->rows_read++) {
        if (reader->rows_read == 0 || !reader->per_tensor) {
            QD_TRY(qd_cursor_read(reader->scales, sizeof(reader->scale), &reader->scale, err));
            QD_TRY(qd_cursor_read(reader->zero_points, sizeof(reader->zero_point), &reader->zero_point, err));
        }
        const void *codes;
        QD_TRY(qd_cursor_lend(reader->codes, panels->depth, &codes, err));
        qd_panels_set_column(panels, column, codes, reader->scale, reader->zero_point);
    }
    return QD_OK;
}

static qd_status build_panels(qd_arena *arena, void *state, const void **value, qd_error *err)
{
    const prepared_weight *from = state;
    const qd_shape *shape = &from->source.weight.shape;
    qd_panels *panels = QD_TRY_NEW(qd_arena_alloc(arena, 1, sizeof(*panels), err));
    *value = panels;
    row_reader reader;
    QD_TRY(qd_panels_new(arena, shape->dims[0], shape->dims[1], panels, err));
    QD_TRY(open_rows(&from->call->context, &from->source, &reader, err));
    return read_panels(&reader, panels, err);
}

static qd_status build_chunks(qd_arena *arena, void *state, const void **value, qd_error *err)
{
    const prepared_weight *from = state;
    uint8_t *const *chunks = NULL;
    const qd_status status = qd_weight_load(arena, &from->source, NULL, &chunks, err);
    *value = chunks;
    return status;
}

/* Finds the weight, chooses between the integer and the float product, and looks in the cache for the form that this
 * product needs. `with_data` also opens the data in the store, and adds that form to the cache if it is missing and
 * there is room. */
static qd_status open_operand(qd_call *call, bool with_data, prepared_weight *operand, qd_error *err)
{
    const linear_args *args = call->args;
    const qd_weight *weight = &operand->source.weight;
    QD_TRY(qd_weight_open(call->context.arena, call->service->store, args->session.value, args->weights.value,
                          with_data, &operand->source, err));
    QD_TRY(check_shapes(call, weight, err));
    operand->mode = takes_integers(weight) ? (activation_mode)args->activations.value : ACTIVATIONS_FLOAT;
    const bool is_panels = operand->mode != ACTIVATIONS_FLOAT;
    const size_t size =
        is_panels ? qd_panels_size(weight->shape.dims[0], weight->shape.dims[1]) : qd_weight_measure(weight).stored;
    const qd_cache_build build = is_panels ? build_panels : build_chunks;
    const void *value;
    QD_TRY(qd_weight_cache_get(call->service->weight_cache, (qd_cache_key){&operand->source.record, is_panels, NULL},
                               size, with_data ? build : NULL, operand, call->context.arena, &value, err));
    if (is_panels)
        operand->panels = value;
    else if (value)
        operand->source.chunks = value;
    return QD_OK;
}

/* Multiplies some rows at a time, so that work which nobody waits for can end. Each row's result is its own, so the
 * steps change no bit. */
static qd_status multiply_in_steps(const qd_call *call, const qd_activations *all, const qd_panels *panels,
                                   float *output, size_t stride, qd_error *err)
{
    /* Each step reads the whole weight from memory, so it must have enough rows to pay for that. */
    enum { PRODUCTS_PER_THREAD = 1 << 30, FEWEST_ROWS = 8 * QD_MATMUL_MAX_ROWS };
    const size_t threads = call->context.workers ? call->context.workers->threads : 1;
    const size_t rows = qd_divide_up(threads * PRODUCTS_PER_THREAD, panels->columns * panels->depth);
    const size_t step = qd_divide_up(rows, FEWEST_ROWS) * FEWEST_ROWS;
    for (size_t first = 0; first < all->rows; first += step) {
        QD_TRY(qd_call_check_wanted(call, err));
        const qd_activations some = qd_activation_rows(all, first, qd_min_size(step, all->rows - first));
        qd_integer_product(&call->context, &some, panels, output + first * stride, stride);
    }
    return QD_OK;
}

static qd_status multiply_integers(const qd_context *context, const prepared_weight *operand, const qd_tensor *input,
                                   float *output, qd_error *err)
{
    const size_t columns = operand->source.weight.shape.dims[0], depth = input->shape.dims[1];
    qd_activations activations;
    QD_TRY(qd_quantize_activations(context, input, operand->mode == ACTIVATIONS_PER_TOKEN, &activations, err));
    if (operand->panels)
        return multiply_in_steps(operand->call, &activations, operand->panels, output, columns, err);

    const size_t band_columns = qd_divide_up(BAND_BYTES, qd_panels_size(QD_PANEL_COLUMNS, depth)) * QD_PANEL_COLUMNS;
    row_reader reader;
    qd_panels band;
    QD_TRY(open_rows(context, &operand->source, &reader, err));
    QD_TRY(qd_panels_new(context->arena, qd_min_size(band_columns, columns), depth, &band, err));
    for (size_t first = 0; first < columns; first += band.columns) {
        band.columns = qd_min_size(band_columns, columns - first);
        QD_TRY(read_panels(&reader, &band, err));
        QD_TRY(multiply_in_steps(operand->call, &activations, &band, output + first, columns, err));
    }
    return QD_OK;
}

static qd_status multiply_floats(const qd_context *context, const prepared_weight *operand, const qd_tensor *input,
                                 float *output, qd_error *err)
{
    const size_t columns = operand->source.weight.shape.dims[0];
    qd_float_product product = {
        .rows = input->shape.dims[0], .depth = input->shape.dims[1], .input = input->data, .stride = columns};
    /* With few input rows, a band is only about the size of a slab, so that it stays in the CPU's cache. With many,
     * larger bands are faster, because OpenBLAS packs the input again for each band. */
    const size_t band_floats = product.rows < 16 ? QD_SLAB_ELEMENTS : BAND_BYTES / sizeof(float);
    const size_t band_columns = qd_max_size(1, band_floats / product.depth);
    qd_cursor *cursor = NULL;
    QD_TRY(qd_cursor_open(context, &operand->source, QD_VIEW_FLOATS, &cursor, err));
    for (size_t first = 0; first < columns; first += product.columns) {
        product.columns = qd_min_size(band_columns, columns - first);
        QD_TRY(qd_call_check_wanted(operand->call, err));
        const void *band;
        QD_TRY(qd_cursor_lend(cursor, product.columns * product.depth * sizeof(float), &band, err));
        product.weights = band;
        product.output = output + first;
        QD_TRY(qd_blas_multiply(context, &product, err));
    }
    return QD_OK;
}

static void add_bias(size_t rows, size_t columns, const float *restrict bias, float *restrict output)
{
    for (size_t row = 0; row < rows; row++)
        for (size_t column = 0; column < columns; column++)
            output[row * columns + column] += bias[column];
}

static qd_status apply_layer(const linear_args *args, const prepared_weight *operand, float *output, qd_error *err)
{
    const size_t columns = operand->source.weight.shape.dims[0], depth = operand->source.weight.shape.dims[1];
    const size_t rows = qd_tensor_count(&args->input.value) / depth;
    if (rows == 0)
        return QD_OK;
    const qd_context *context = &operand->call->context;
    const qd_tensor matrix = {QD_F32, {2, {rows, depth}}, args->input.value.data};
    QD_TRY(operand->mode == ACTIVATIONS_FLOAT ? multiply_floats(context, operand, &matrix, output, err)
                                              : multiply_integers(context, operand, &matrix, output, err));
    if (args->bias.given)
        add_bias(rows, columns, args->bias.value.data, output);
    if (!context->kernels->all_finite(rows * columns, output))
        return qd_fail(err, QD_NOT_FINITE, "output", "is not finite in float32; scale the input or the weights down");
    return QD_OK;
}

static qd_status handle_linear(qd_call *call, const void *arguments, qd_error *err)
{
    const linear_args *args = arguments;
    QD_TRY(qd_tensor_check_finite(&call->context, &args->input.value, "input", err));
    if (args->bias.given)
        QD_TRY(qd_tensor_check_finite(&call->context, &args->bias.value, "bias", err));

    prepared_weight operand = {.call = call};
    QD_TRY(open_operand(call, false, &operand, err));
    /* The cache lacks the weight, so it is opened again with its data. Another call may have replaced the weight since
     * the first look, so its shape is checked again too. */
    if (!operand.panels && !operand.source.chunks) {
        QD_TRY(qd_call_check_wanted(call, err));
        QD_TRY(open_operand(call, true, &operand, err));
    }

    const qd_shape shape = output_shape(&args->input.value.shape, &operand.source.weight);
    qd_tensor output;
    float *values = QD_TRY_NEW(qd_tensor_new(call->context.arena, QD_F32, &shape, &output, err));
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
     .access = QD_READS_SESSION,
     .summary = "Multiply activations by a stored weight",
     .flags = QD_ROUTE_TENSORS | QD_ROUTE_ALWAYS_HEAVY,
     .fields = linear_fields,
     .args_size = sizeof(linear_args),
     .handle = handle_linear},
    {0},
};
