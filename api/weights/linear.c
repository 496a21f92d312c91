#include "api/weights/linear.h"

#include "api/weights/cache.h"
#include "core/kernels/matmul.h"
#include "core/weights/blas.h"
#include "core/weights/int8_matmul.h"

/* A weight that is not cached in its final form is unpacked in bands of whole rows, each of about this size. */
enum { BAND_BYTES = 4 << 20 };

/* The integer product needs int8 codes whose scale does not change along a row. */
static bool takes_integers(const qd_weight *weight)
{
    const qd_scheme *scheme = &weight->format.scheme;
    if (weight->kept || scheme->dtype.kind != QD_DTYPE_INT || scheme->dtype.bits != 8 || scheme->block_size != 0)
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
    const qd_operand *from = state;
    const qd_shape *shape = &from->source.weight.shape;
    qd_panels *panels = qd_arena_alloc(arena, 1, sizeof(*panels), err);
    if (!panels)
        return qd_failure(err);
    *value = panels;
    row_reader reader;
    QD_TRY(qd_panels_new(arena, shape->dims[0], shape->dims[1], panels, err));
    QD_TRY(open_rows(from->context, &from->source, &reader, err));
    return read_panels(&reader, panels, err);
}

static qd_status build_chunks(qd_arena *arena, void *state, const void **value, qd_error *err)
{
    const qd_operand *from = state;
    uint8_t *const *chunks = NULL;
    const qd_status status = qd_weight_load(arena, &from->source, NULL, &chunks, err);
    *value = chunks;
    return status;
}

/* Finds the weight, chooses between the integer and the float product, and takes the weight's data for it from the
 * cache. `with_data` also opens the data in the store, and adds it to the cache if that lacks it. */
static qd_status open_operand(qd_call *call, const char *session, const char *name, qd_activation_mode mode,
                              qd_operand_check check, bool with_data, qd_operand *operand, qd_error *err)
{
    const qd_weight *weight = &operand->source.weight;
    QD_TRY(qd_weight_open(call->context.arena, call->service->store, session, name, with_data, &operand->source, err));
    QD_TRY(check(call, weight, err));
    operand->mode = takes_integers(weight) ? mode : QD_ACTIVATIONS_FLOAT;
    const bool is_panels = operand->mode != QD_ACTIVATIONS_FLOAT;
    const size_t size =
        is_panels ? qd_panels_size(weight->shape.dims[0], weight->shape.dims[1]) : qd_weight_measure(weight).stored;
    const qd_cache_build build = is_panels ? build_panels : build_chunks;
    const void *value;
    QD_TRY(qd_weight_cache_get(call->service->weight_cache, (qd_cache_key){&operand->source.record, is_panels}, size,
                               with_data ? build : NULL, operand, call->context.arena, &value, err));
    if (is_panels)
        operand->panels = value;
    else if (value)
        operand->source.chunks = value;
    return QD_OK;
}

qd_status qd_operand_get(qd_call *call, const char *session, const char *name, qd_activation_mode mode,
                         qd_operand_check check, qd_operand *out, qd_error *err)
{
    *out = (qd_operand){.context = &call->context};
    QD_TRY(open_operand(call, session, name, mode, check, false, out, err));
    if (out->panels || out->source.chunks)
        return QD_OK;
    /* The weight may have been replaced in the meantime, so it is found and checked again. */
    return open_operand(call, session, name, mode, check, true, out, err);
}

static qd_status multiply_integers(const qd_context *context, const qd_operand *operand, const qd_tensor *input,
                                   float *output, qd_error *err)
{
    const size_t columns = operand->source.weight.shape.dims[0], depth = input->shape.dims[1];
    qd_activations activations;
    QD_TRY(qd_quantize_activations(context, input, operand->mode == QD_ACTIVATIONS_PER_TOKEN, &activations, err));
    if (operand->panels) {
        qd_integer_product(context, &activations, operand->panels, output, columns);
        return QD_OK;
    }

    const size_t band_columns = qd_divide_up(BAND_BYTES, qd_panels_size(QD_PANEL_COLUMNS, depth)) * QD_PANEL_COLUMNS;
    row_reader reader;
    qd_panels band;
    QD_TRY(open_rows(context, &operand->source, &reader, err));
    QD_TRY(qd_panels_new(context->arena, qd_min_size(band_columns, columns), depth, &band, err));
    for (size_t first = 0; first < columns; first += band.columns) {
        band.columns = qd_min_size(band_columns, columns - first);
        QD_TRY(read_panels(&reader, &band, err));
        qd_integer_product(context, &activations, &band, output + first, columns);
    }
    return QD_OK;
}

static qd_status multiply_floats(const qd_context *context, const qd_operand *operand, const qd_tensor *input,
                                 float *output, qd_error *err)
{
    const size_t columns = operand->source.weight.shape.dims[0];
    qd_float_product product = {
        .rows = input->shape.dims[0], .depth = input->shape.dims[1], .input = input->data, .stride = columns};
    /* With few input rows, a band is one slab, which stays in the CPU's cache. With many, OpenBLAS packs the input
     * again for each band, so larger bands are faster. */
    const size_t band_floats = product.rows < 16 ? QD_SLAB_ELEMENTS : BAND_BYTES / sizeof(float);
    const size_t band_columns = qd_max_size(1, band_floats / product.depth);
    qd_cursor *cursor = NULL;
    QD_TRY(qd_cursor_open(context, &operand->source, QD_VIEW_FLOATS, &cursor, err));
    for (size_t first = 0; first < columns; first += product.columns) {
        product.columns = qd_min_size(band_columns, columns - first);
        const void *band;
        QD_TRY(qd_cursor_lend(cursor, product.columns * product.depth * sizeof(float), &band, err));
        product.weights = band;
        product.output = output + first;
        QD_TRY(qd_blas_multiply(context, &product, err));
    }
    return QD_OK;
}

qd_status qd_operand_multiply(const qd_operand *operand, const qd_tensor *input, float *output, qd_error *err)
{
    if (operand->mode == QD_ACTIVATIONS_FLOAT)
        return multiply_floats(operand->context, operand, input, output, err);
    return multiply_integers(operand->context, operand, input, output, err);
}
