/* The route /linear, which multiplies activations by a stored weight and adds a bias. */
#include "api/routes/routes.h"
#include "api/weights/cache.h"
#include "api/weights/packing.h"
#include "core/convert.h"
#include "core/kernels/kernels.h"
#include "core/weights/blas.h"

/* The size of the bands of whole rows in which a weight is unpacked and multiplied. The product through OpenBLAS always
 * works in bands, and the others do if the cache has no room for the weight. */
enum { BAND_BYTES = 4 << 20 };

typedef enum activation_mode {
    ACTIVATIONS_DYNAMIC,
    ACTIVATIONS_PER_TOKEN,
    ACTIVATIONS_PER_BLOCK,
    ACTIVATIONS_FLOAT,
} activation_mode;
static const char *const activation_modes[] = {"dynamic", "per_token", "per_block", "float", NULL};

/* How a product needs its weight laid out. The cache keeps each form apart. */
typedef enum weight_form { FORM_CHUNKS, FORM_PANELS, FORM_GROUPS } weight_form;

typedef struct linear_args {
    qd_text_arg session;
    qd_text_arg weights;
    qd_tensor_arg input;
    qd_tensor_arg bias;
    qd_int_arg activations;
} linear_args;

/* A weight, prepared for one of the products. */
typedef struct prepared_weight {
    const qd_call *call;
    qd_weight_source source;
    /* The mode that was asked for, or ACTIVATIONS_FLOAT if that mode's integer product cannot use this weight. */
    activation_mode mode;
    weight_form form;
    const void *cached; /* The weight in that form, or NULL if the cache lacks it. */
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

/* Whether the kernel table's float product suits the weight better than OpenBLAS does. */
static bool multiplies_floats_packed(const qd_kernels *kernels, const qd_weight *weight)
{
    /* The scalar kernel calls fmaf for each product, which a CPU with no better table has to emulate. */
    if (kernels == &qd_kernels_scalar || !qd_fits_groups(weight))
        return false;
    /* Tiny groups would be mostly padding, and very long rows would not fit in a band. */
    const qd_grouped_weights panel = qd_groups_of(weight, QD_WIDE_COLUMNS);
    return panel.group_size >= QD_GROUP_STEP && qd_grouped_size(&panel) <= BAND_BYTES;
}

static qd_status choose_product(activation_mode asked, prepared_weight *operand, qd_error *err)
{
    const qd_weight *weight = &operand->source.weight;
    operand->mode = asked;
    if (asked == ACTIVATIONS_PER_BLOCK) {
        operand->form = FORM_GROUPS;
        if (!qd_fits_groups(weight))
            return qd_fail(err, QD_INVALID, "activations",
                           "per_block needs integers of up to 8 bits in groups along each row, which '%s' lacks; store "
                           "it with such a dtype and a block_size of up to %d on the last axis, or leave this out",
                           weight->name, QD_MOST_GROUP_DEPTH);
    } else if (asked != ACTIVATIONS_FLOAT && qd_fits_panels(weight)) {
        operand->form = FORM_PANELS;
    } else {
        operand->mode = ACTIVATIONS_FLOAT;
        operand->form = multiplies_floats_packed(operand->call->context.kernels, weight) ? FORM_GROUPS : FORM_CHUNKS;
    }
    return QD_OK;
}

static qd_status build_panels(qd_arena *arena, void *state, const void **value, qd_error *err)
{
    const prepared_weight *from = state;
    const qd_shape *shape = &from->source.weight.shape;
    qd_panels *panels = QD_TRY_NEW(qd_arena_alloc(arena, 1, sizeof(*panels), err));
    *value = panels;
    qd_row_reader reader;
    QD_TRY(qd_panels_new(arena, shape->dims[0], shape->dims[1], panels, err));
    QD_TRY(qd_rows_open(&from->call->context, &from->source, &reader, err));
    return qd_rows_to_panels(&reader, panels, err);
}

static qd_status build_groups(qd_arena *arena, void *state, const void **value, qd_error *err)
{
    const prepared_weight *from = state;
    qd_grouped_weights *groups = QD_TRY_NEW(qd_arena_alloc(arena, 1, sizeof(*groups), err));
    *groups = qd_groups_of(&from->source.weight, from->source.weight.shape.dims[0]);
    *value = groups;
    qd_row_reader reader;
    QD_TRY(qd_grouped_reserve(arena, groups, err));
    QD_TRY(qd_rows_open(&from->call->context, &from->source, &reader, err));
    return qd_rows_to_groups(&reader, groups, err);
}

static qd_status build_chunks(qd_arena *arena, void *state, const void **value, qd_error *err)
{
    const prepared_weight *from = state;
    uint8_t *const *chunks = NULL;
    const qd_status status = qd_weight_load(arena, &from->source, NULL, &chunks, err);
    *value = chunks;
    return status;
}

static const qd_cache_build builders[] = {
    [FORM_CHUNKS] = build_chunks, [FORM_PANELS] = build_panels, [FORM_GROUPS] = build_groups};

static size_t size_in_form(const qd_weight *weight, weight_form form)
{
    if (form == FORM_CHUNKS)
        return qd_weight_measure(weight).stored;
    if (form == FORM_PANELS)
        return qd_panels_size(weight->shape.dims[0], weight->shape.dims[1]);
    const qd_grouped_weights groups = qd_groups_of(weight, weight->shape.dims[0]);
    return qd_grouped_size(&groups);
}

/* Finds the weight, chooses a product, and looks in the cache for the form that this product needs. `with_data` also
 * opens the data in the store, and adds that form to the cache if it is missing and there is room. */
static qd_status open_operand(qd_call *call, bool with_data, prepared_weight *operand, qd_error *err)
{
    const linear_args *args = call->args;
    const qd_weight *weight = &operand->source.weight;
    QD_TRY(qd_weight_open(call->context.arena, call->service->store, args->session.value, args->weights.value,
                          with_data, &operand->source, err));
    QD_TRY(check_shapes(call, weight, err));
    QD_TRY(choose_product((activation_mode)args->activations.value, operand, err));
    const weight_form form = operand->form;
    QD_TRY(qd_weight_cache_get(call->service->weight_cache, (qd_cache_key){&operand->source.record, (int)form, NULL},
                               size_in_form(weight, form), with_data ? builders[form] : NULL, operand,
                               call->context.arena, &operand->cached, err));
    if (form == FORM_CHUNKS && operand->cached)
        operand->source.chunks = operand->cached;
    return QD_OK;
}

/* A product takes this many rows at a time, so that work which nobody waits for can end. Each row's result is its own,
 * so the steps change no bit. */
static size_t rows_in_a_step(const qd_call *call, size_t columns, size_t depth)
{
    /* Each step reads the whole weight from memory, so it must have enough rows to pay for that. */
    enum { PRODUCTS_PER_THREAD = 1 << 30, FEWEST_ROWS = 11 * QD_MATMUL_MAX_ROWS };
    const size_t threads = call->context.workers ? call->context.workers->threads : 1;
    const size_t rows = qd_divide_up(threads * PRODUCTS_PER_THREAD, qd_max_size(columns, QD_WIDE_COLUMNS) * depth);
    return qd_divide_up(rows, FEWEST_ROWS) * FEWEST_ROWS;
}

static qd_status step_through_panels(const qd_call *call, const qd_activations *all, const qd_panels *panels,
                                     float *output, size_t stride, qd_error *err)
{
    const size_t step = rows_in_a_step(call, panels->columns, panels->depth);
    for (size_t first = 0; first < all->rows; first += step) {
        QD_TRY(qd_call_check_wanted(call, err));
        const qd_activations some = qd_activation_rows(all, first, qd_min_size(step, all->rows - first));
        QD_TRY(qd_integer_product(&call->context, &some, panels, output + first * stride, stride, err));
    }
    return QD_OK;
}

static qd_status multiply_panels(const qd_context *context, const prepared_weight *operand, const qd_tensor *input,
                                 float *output, qd_error *err)
{
    const size_t columns = operand->source.weight.shape.dims[0], depth = input->shape.dims[1];
    qd_activations activations;
    QD_TRY(qd_quantize_activations(context, input, operand->mode == ACTIVATIONS_PER_TOKEN, &activations, err));
    if (operand->cached)
        return step_through_panels(operand->call, &activations, operand->cached, output, columns, err);

    const size_t band_columns = qd_divide_up(BAND_BYTES, qd_panels_size(QD_PANEL_COLUMNS, depth)) * QD_PANEL_COLUMNS;
    qd_row_reader reader;
    qd_panels band;
    QD_TRY(qd_rows_open(context, &operand->source, &reader, err));
    QD_TRY(qd_panels_new(context->arena, qd_min_size(band_columns, columns), depth, &band, err));
    for (size_t first = 0; first < columns; first += band.columns) {
        band.columns = qd_min_size(band_columns, columns - first);
        QD_TRY(qd_rows_to_panels(&reader, &band, err));
        QD_TRY(step_through_panels(operand->call, &activations, &band, output + first, columns, err));
    }
    return QD_OK;
}

static qd_status step_through_groups(const prepared_weight *operand, const qd_tensor *input,
                                     const qd_grouped_weights *groups, float *output, qd_error *err)
{
    const qd_call *call = operand->call;
    const size_t rows = input->shape.dims[0], depth = groups->depth, stride = operand->source.weight.shape.dims[0];
    const size_t step = qd_min_size(rows_in_a_step(call, groups->columns, depth), qd_grouped_most_rows(groups));
    for (size_t first = 0; first < rows; first += step) {
        QD_TRY(qd_call_check_wanted(call, err));
        const qd_tensor some = {
            QD_F32, {2, {qd_min_size(step, rows - first), depth}}, (const float *)input->data + first * depth};
        float *out = output + first * stride;
        QD_TRY(operand->mode == ACTIVATIONS_PER_BLOCK
                   ? qd_grouped_integer_product(&call->context, &some, groups, out, stride, err)
                   : qd_grouped_float_product(&call->context, &some, groups, out, stride, err));
    }
    return QD_OK;
}

static qd_status multiply_groups(const qd_context *context, const prepared_weight *operand, const qd_tensor *input,
                                 float *output, qd_error *err)
{
    if (operand->cached)
        return step_through_groups(operand, input, operand->cached, output, err);

    const size_t columns = operand->source.weight.shape.dims[0];
    qd_grouped_weights band = qd_groups_of(&operand->source.weight, QD_WIDE_COLUMNS);
    const size_t band_columns = qd_divide_up(BAND_BYTES, qd_grouped_size(&band)) * QD_WIDE_COLUMNS;
    band.columns = qd_min_size(band_columns, columns);
    qd_row_reader reader;
    QD_TRY(qd_rows_open(context, &operand->source, &reader, err));
    QD_TRY(qd_grouped_reserve(context->arena, &band, err));
    for (size_t first = 0; first < columns; first += band.columns) {
        band.columns = qd_min_size(band_columns, columns - first);
        QD_TRY(qd_rows_to_groups(&reader, &band, err));
        QD_TRY(step_through_groups(operand, input, &band, output + first, err));
    }
    return QD_OK;
}

static qd_status multiply_by_blas(const qd_context *context, const prepared_weight *operand, const qd_tensor *input,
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
    if (operand->form == FORM_PANELS)
        QD_TRY(multiply_panels(context, operand, &matrix, output, err));
    else if (operand->form == FORM_GROUPS)
        QD_TRY(multiply_groups(context, operand, &matrix, output, err));
    else
        QD_TRY(multiply_by_blas(context, operand, &matrix, output, err));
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
    if (!operand.cached) {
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
     .help = "On int8 weights, dynamic quantizes the input with one scale, and per_token with one for each row; on "
             "any other weight they leave it as it is, as float does. per_block quantizes it in the groups of an "
             "integer weight that has a block_size."},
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
