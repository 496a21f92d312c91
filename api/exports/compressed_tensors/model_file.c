/* Writes model.safetensors, converting each weight's codes, scales and zero points while the file is sent. */
#include <stdlib.h>

#include "api/exports/compressed_tensors/checkpoint.h"
#include "api/formats/text/text.h"

/* The most codes or scales that are converted at a time. A full run of codes packs into whole 32-bit words. */
enum { RUN = 16384 };

/* Codes fill 32-bit words from their lowest bits, and the last word is padded with zero bits. */
static size_t packed_words(size_t codes, int bits)
{
    return qd_divide_up(codes, (size_t)(32 / bits));
}

/* Gives `size` more bytes at the end of `out`, all zero, or NULL. */
static uint8_t *extend(qd_buffer *out, size_t size, qd_error *err)
{
    if (qd_buffer_reserve(out, size, err) != QD_OK)
        return NULL;
    out->size += size;
    return memset(out->data + out->size - size, 0, size);
}

/* The file holds each code plus 2^(bits-1), which in two's complement is the code with its top bit flipped. Its
 * words are little-endian, so they can be filled one byte after another. */
static void pack_run(int bits, size_t n, const uint8_t *restrict codes, uint8_t *restrict packed)
{
    if (bits == 8) {
        for (size_t i = 0; i < n; i++)
            packed[i] = codes[i] ^ 0x80;
        return;
    }
    for (size_t i = 0; i < n / 2; i++)
        packed[i] = (uint8_t)(((codes[2 * i] & 0xF) | codes[2 * i + 1] << 4) ^ 0x88);
    if (n % 2 != 0)
        packed[n / 2] = (codes[n - 1] & 0xF) ^ 0x8;
}

static qd_status pack_rows(const qd_stream_part *part, qd_cursor *cursor, size_t done, qd_buffer *out, qd_error *err)
{
    const qd_weight *weight = &part->source->weight;
    const int bits = weight->format.scheme.dtype.bits;
    const size_t length = weight->shape.dims[1];
    const size_t column = done % (4 * packed_words(length, bits)) * (size_t)(8 / bits);
    const size_t count = qd_min_size(RUN, length - column);
    const void *codes;
    QD_TRY(qd_cursor_lend(cursor, count, &codes, err));
    uint8_t *packed = QD_TRY_NEW(extend(out, 4 * packed_words(count, bits), err));
    pack_run(bits, count, codes, packed);
    return QD_OK;
}

/* Unlike codes, zero points are packed down each column. */
static qd_status pack_zero_points(const qd_stream_part *part, qd_cursor *cursor, size_t done, qd_buffer *out,
                                  qd_error *err)
{
    const qd_weight *weight = &part->source->weight;
    const size_t bits = (size_t)weight->format.scheme.dtype.bits, per_word = 32 / bits, rows = weight->shape.dims[0];
    const size_t columns = part->size / 4 / qd_divide_up(rows, per_word);
    const size_t first_row = done / 4 / columns * per_word;
    uint8_t *words = QD_TRY_NEW(extend(out, 4 * columns, err));
    for (size_t row = 0; row < qd_min_size(per_word, rows - first_row); row++) {
        const void *zero_points;
        QD_TRY(qd_cursor_lend(cursor, columns, &zero_points, err));
        for (size_t column = 0; column < columns; column++) {
            const int raised = ((const int8_t *)zero_points)[column] + (1 << (bits - 1));
            words[4 * column + row * bits / 8] |= (uint8_t)(raised << (row * bits % 8));
        }
    }
    return QD_OK;
}

static qd_status narrow_scales(const qd_stream_part *part, qd_cursor *cursor, size_t done, qd_buffer *out,
                               qd_error *err)
{
    const size_t count = qd_min_size(RUN, (part->size - done) / sizeof(uint16_t));
    const void *scales;
    QD_TRY(qd_cursor_lend(cursor, count * sizeof(float), &scales, err));
    uint16_t *narrow = (uint16_t *)QD_TRY_NEW(extend(out, count * sizeof(*narrow), err));
    for (size_t i = 0; i < count; i++)
        narrow[i] = qd_narrow_scale(((const float *)scales)[i], qd_exported_scale_element(&part->source->weight));
    return QD_OK;
}

/* One tensor of the file. */
typedef struct file_tensor {
    const char *name; /* It comes first, for qd_compare_names. */
    qd_tensor tensor;
    qd_stream_part part;
} file_tensor;

/* `plan` is an array of file_tensor. */
static qd_status add_tensor(qd_buffer *plan, const char *suffix, qd_tensor tensor, qd_stream_part part, qd_error *err)
{
    const char *name = QD_TRY_NEW(qd_arena_format(plan->arena, err, "%s%s", part.source->weight.name, suffix));
    part.size = qd_tensor_size(&tensor);
    return qd_buffer_append(plan, &(file_tensor){name, tensor, part}, sizeof(file_tensor), err);
}

/* Adds a short vector, whose elements are copied. */
static qd_status add_constant(qd_buffer *plan, const char *name, qd_tensor tensor, qd_error *err)
{
    const size_t size = qd_tensor_size(&tensor);
    const qd_stream_part part = {.size = size,
                                 .bytes = QD_TRY_NEW(qd_arena_copy(plan->arena, tensor.data, size, 1, err))};
    tensor.data = NULL;
    return qd_buffer_append(plan, &(file_tensor){name, tensor, part}, sizeof(file_tensor), err);
}

static qd_status add_scale(qd_buffer *plan, const qd_calibrated_scale *scale, qd_error *err)
{
    const bool is_wide = scale->element == QD_F32;
    const uint16_t narrow = is_wide ? 0 : qd_narrow_scale(scale->value, scale->element);
    return add_constant(
        plan, scale->name,
        (qd_tensor){scale->element, qd_vector_shape(1), is_wide ? (const void *)&scale->value : &narrow}, err);
}

static qd_status add_view(qd_buffer *plan, const char *suffix, const qd_weight_source *source, qd_weight_view view,
                          qd_error *err)
{
    return add_tensor(plan, suffix, qd_view_tensor(&source->weight, view), (qd_stream_part){source, .view = view}, err);
}

static qd_status add_block_scaled(qd_buffer *plan, const qd_weight_source *source, qd_error *err)
{
    const qd_weight *weight = &source->weight;
    QD_TRY(add_view(plan, qd_weight_packed_bits(weight) ? "_packed" : "", source, QD_VIEW_CODE_BYTES, err));
    QD_TRY(add_view(plan, "_scale", source, QD_VIEW_SCALE_BYTES, err));
    if (!qd_dtype_has_global_scale(weight->format.scheme.dtype))
        return QD_OK;
    const char *name = QD_TRY_NEW(qd_arena_format(plan->arena, err, "%s_global_scale", weight->name));
    return add_scale(plan, &(qd_calibrated_scale){name, QD_F32, qd_exported_global_scale(weight)}, err);
}

static qd_tensor matrix(qd_element element, size_t rows, size_t columns)
{
    return (qd_tensor){element, {2, {rows, columns}}, NULL};
}

static qd_status add_weight(qd_buffer *plan, const qd_checkpoint *checkpoint, const qd_weight_source *source,
                            qd_error *err)
{
    const qd_weight *weight = &source->weight;
    if (weight->kept)
        return add_view(plan, "", source, QD_VIEW_CODES, err);
    if (qd_dtype_is_block_scaled(weight->format.scheme.dtype))
        return add_block_scaled(plan, source, err);

    /* The file has a vector of one for a single scale, and a column for the scales of channels. */
    qd_tensor scales = {qd_exported_scale_element(weight), qd_weight_scale_shape(weight, &weight->shape), NULL};
    if (scales.shape.rank < 2)
        scales.shape.dims[scales.shape.rank++] = 1;
    QD_TRY(
        add_tensor(plan, "_scale", scales,
                   (qd_stream_part){source, QD_VIEW_SCALES, .convert = scales.element != QD_F32 ? narrow_scales : NULL,
                                    .stride = {sizeof(uint16_t), sizeof(float)}},
                   err));
    if (!qd_is_packed_in_words(checkpoint, weight))
        return add_view(plan, "", source, QD_VIEW_CODES, err);

    const int bits = weight->format.scheme.dtype.bits;
    const size_t rows = weight->shape.dims[0], columns = weight->shape.dims[1];
    QD_TRY(add_tensor(plan, "_packed", matrix(QD_I32, rows, packed_words(columns, bits)),
                      (qd_stream_part){source, QD_VIEW_CODES, .convert = pack_rows,
                                       .stride = {4 * packed_words(columns, bits), columns}},
                      err));
    const char *name = QD_TRY_NEW(qd_arena_format(plan->arena, err, "%s_shape", weight->name));
    QD_TRY(add_constant(plan, name, (qd_tensor){QD_I64, qd_vector_shape(2), weight->shape.dims}, err));
    if (weight->format.scheme.symmetric)
        return QD_OK;
    const size_t groups = scales.shape.dims[1];
    return add_tensor(plan, "_zero_point", matrix(QD_I32, packed_words(rows, bits), groups),
                      (qd_stream_part){source, QD_VIEW_ZERO_POINTS, .convert = pack_zero_points,
                                       .stride = {4 * groups, (size_t)(32 / bits) * groups}},
                      err);
}

/* The header lists the tensors by name. Their data keeps that order, for readers that take it in one pass, unless a
 * tensor would then be misaligned. In that case it goes by falling element size, which aligns every one. */
static void lay_out(const file_tensor *tensors, size_t count, qd_header_entry *entries, qd_stream_part *parts)
{
    bool is_aligned = true;
    for (size_t i = 0, offset = 0; i < count; offset += tensors[i++].part.size)
        is_aligned &= offset % qd_element_size(tensors[i].tensor.element) == 0;
    for (size_t size = sizeof(int64_t), placed = 0, offset = 0; placed < count; size /= 2)
        for (size_t i = 0; i < count; i++) {
            const file_tensor *tensor = &tensors[i];
            if (!is_aligned && qd_element_size(tensor->tensor.element) != size)
                continue;
            const qd_weight_source *source = tensor->part.source;
            entries[i] =
                (qd_header_entry){tensor->name, &tensor->tensor, source ? source->weight.opaque_dtype : 0, offset};
            parts[placed++] = tensor->part;
            offset += tensor->part.size;
        }
}

qd_status qd_send_model_file(const qd_checkpoint *checkpoint, qd_error *err)
{
    qd_call *call = checkpoint->call;
    qd_buffer plan = {.arena = call->context.arena};
    QD_TRY(qd_buffer_reserve(&plan, checkpoint->count * sizeof(file_tensor), err));
    qd_weight_source *sources = QD_TRY_NEW(qd_arena_alloc(plan.arena, checkpoint->count, sizeof(*sources), err));
    for (size_t i = 0; i < checkpoint->count; i++) {
        sources[i] = (qd_weight_source){.store = call->service->store, .weight = checkpoint->weights[i]};
        QD_TRY(add_weight(&plan, checkpoint, &sources[i], err));
    }
    for (size_t i = 0; i < checkpoint->scale_count; i++)
        QD_TRY(add_scale(&plan, &checkpoint->scales[i], err));
    const size_t count = plan.size / sizeof(file_tensor);
    qd_stream_part *parts = QD_TRY_NEW(qd_arena_alloc(plan.arena, count, sizeof(*parts), err));
    qd_header_entry *entries = QD_TRY_NEW(qd_arena_alloc(plan.arena, count, sizeof(*entries), err));
    qsort(plan.data, count, sizeof(file_tensor), qd_compare_names);
    lay_out((const void *)plan.data, count, entries, parts);

    qd_put_text(call->reply, "format", "pt");
    QD_TRY(qd_value_check(call->reply, err));
    qd_bytes header;
    QD_TRY(qd_write_safetensors_entries(&call->context, call->reply, entries, count, &header, err));
    return qd_stream_weights(call, "application/x-safetensors", header, parts, count, err);
}
