#include "api/weights/reader.h"

#include <string.h>

#include "api/blobs.h"
#include "core/kernels/kernels.h"
#include "core/schemes/block_scales.h"

/* A weight up to this size is read whole in the transaction that finds it, which is cheaper than taking a lease. */
enum { SNAPSHOT_BYTES = 4 << 20 };

static qd_chunk codes_chunk(const qd_weight *weight, const qd_tiling *tiling, size_t slab)
{
    return (qd_chunk){weight->blob, qd_codes_chunk(slab),
                      qd_weight_codes_size(weight, qd_tiling_slab(tiling, slab).count), NULL};
}

static qd_shape set_shape(const qd_weight *weight, const qd_tiling *tiling, size_t set)
{
    const qd_slab first = qd_tiling_slab(tiling, qd_tiling_member(tiling, set, 0));
    return qd_weight_scale_shape(weight, &first.shape);
}

static qd_chunk scales_chunk(const qd_weight *weight, const qd_tiling *tiling, size_t set)
{
    const qd_shape shape = set_shape(weight, tiling, set);
    return (qd_chunk){weight->blob, qd_scales_chunk(set),
                      qd_shape_count(&shape) * (qd_weight_scale_size(weight) + qd_weight_zero_point_size(weight)),
                      NULL};
}

qd_status qd_weight_load(qd_arena *arena, const qd_weight_source *source, qd_txn *txn, uint8_t *const **out,
                         qd_error *err)
{
    const qd_weight *weight = &source->weight;
    qd_tiling tiling;
    QD_TRY(qd_weight_tiling(weight, &tiling, err));
    uint8_t **chunks = QD_TRY_NEW(qd_arena_zeroed(arena, 2 * tiling.slab_count, sizeof(*chunks), err));
    const size_t count = tiling.slab_count + (weight->kept ? 0 : tiling.set_count);
    for (size_t i = 0; i < count; i++) {
        qd_chunk chunk = i < tiling.slab_count ? codes_chunk(weight, &tiling, i)
                                               : scales_chunk(weight, &tiling, i - tiling.slab_count);
        chunk.room = chunks[chunk.index] = QD_TRY_NEW(qd_arena_alloc(arena, chunk.size, 1, err));
        if (source->chunks)
            memcpy(chunk.room, source->chunks[chunk.index], chunk.size);
        else if (txn)
            QD_TRY(qd_store_get_chunk(txn, chunk.blob, chunk.index, chunk.room, chunk.size, err));
        else
            QD_TRY(qd_read_chunk(source->store, chunk, err));
    }
    *out = chunks;
    return QD_OK;
}

typedef struct lookup {
    qd_arena *arena;
    const char *session, *name;
    bool load_if_small;
    qd_weight_source *source;
} lookup;

static qd_status look_up(qd_txn *txn, void *state, qd_error *err)
{
    const lookup *wanted = state;
    qd_weight_source *source = wanted->source;
    QD_TRY(qd_store_use_session(txn, wanted->session, err));
    QD_TRY(qd_store_get_record(txn, wanted->arena, QD_RECORD_WEIGHT, wanted->session, wanted->name, false,
                               &source->record, err));
    QD_TRY(qd_weight_decode(&source->record, &source->weight, err));
    if (wanted->load_if_small && qd_weight_measure(&source->weight).stored <= SNAPSHOT_BYTES)
        return qd_weight_load(wanted->arena, source, txn, &source->chunks, err);
    return QD_OK;
}

qd_status qd_weight_open(qd_arena *arena, qd_store *store, const char *session, const char *name, bool with_data,
                         qd_weight_source *out, qd_error *err)
{
    *out = (qd_weight_source){.store = store};
    QD_TRY(qd_store_read(store, look_up, &(lookup){arena, session, name, with_data, out}, err));
    if (out->chunks || !with_data)
        return QD_OK;

    qd_lease *lease;
    QD_TRY(qd_lease_in_arena(arena, store, &lease, err));
    QD_TRY(qd_store_lease_record(lease, arena, QD_RECORD_WEIGHT, session, name, false, &out->record, err));
    return qd_weight_decode(&out->record, &out->weight, err);
}

qd_tensor qd_view_tensor(const qd_weight *weight, qd_weight_view view)
{
    const qd_dtype dtype = weight->format.scheme.dtype;
    qd_shape shape = weight->shape;
    switch (view) {
    case QD_VIEW_FLOATS:
        return (qd_tensor){QD_F32, shape, NULL};
    case QD_VIEW_CODES:
        return (qd_tensor){qd_weight_code_element(weight), shape, NULL};
    case QD_VIEW_SCALES:
        return (qd_tensor){QD_F32, qd_weight_scale_shape(weight, &shape), NULL};
    case QD_VIEW_ZERO_POINTS:
        return (qd_tensor){qd_dtype_zero_point_element(dtype), qd_weight_scale_shape(weight, &shape), NULL};
    case QD_VIEW_CODE_BYTES:
        shape.dims[1] = qd_weight_codes_size(weight, shape.dims[1]);
        return (qd_tensor){qd_weight_packed_bits(weight) ? QD_U8 : qd_weight_code_element(weight), shape, NULL};
    case QD_VIEW_SCALE_BYTES:
        return (qd_tensor){qd_dtype_is_mx(dtype) ? QD_U8 : QD_F8_E4M3, qd_weight_scale_shape(weight, &shape), NULL};
    case QD_VIEW_GLOBAL_SCALE:
        break;
    }
    return (qd_tensor){.element = QD_F32};
}

struct qd_cursor {
    const qd_context *context;
    qd_weight_source source;
    qd_tiling tiling;
    qd_weight_view view;
    size_t next;    /* The next slab to read; for scales and zero points, the next slab set. */
    qd_bytes ready; /* The bytes that have been read from the store, and not yet given to the caller. */
    qd_buffer stored_codes, codes, stored_scales, scales, zeros, floats, gathered;
};

qd_status qd_cursor_open(const qd_context *context, const qd_weight_source *source, qd_weight_view view,
                         qd_cursor **slot, qd_error *err)
{
    qd_cursor *cursor = *slot;
    if (!cursor) {
        cursor = *slot = QD_TRY_NEW(qd_arena_zeroed(context->arena, 1, sizeof(*cursor), err));
        cursor->context = context;
        cursor->stored_codes = cursor->codes = cursor->stored_scales = cursor->scales = cursor->zeros = cursor->floats =
            cursor->gathered = (qd_buffer){.arena = context->arena};
    }
    cursor->source = *source;
    cursor->view = view;
    cursor->next = 0;
    cursor->ready = (qd_bytes){0};
    return qd_weight_tiling(&source->weight, &cursor->tiling, err);
}

static qd_status fetch(const qd_cursor *cursor, qd_chunk chunk, qd_buffer *buffer, const uint8_t **out, qd_error *err)
{
    if (cursor->source.chunks) {
        *out = cursor->source.chunks[chunk.index];
        return QD_OK;
    }
    QD_TRY(qd_buffer_reserve(buffer, chunk.size, err));
    *out = chunk.room = buffer->data;
    return qd_read_chunk(cursor->source.store, chunk, err);
}

static qd_status read_codes(qd_cursor *cursor, size_t index, qd_tensor *out, qd_error *err)
{
    const qd_weight *weight = &cursor->source.weight;
    const qd_slab slab = qd_tiling_slab(&cursor->tiling, index);
    const uint8_t *codes;
    QD_TRY(fetch(cursor, codes_chunk(weight, &cursor->tiling, index), &cursor->stored_codes, &codes, err));
    const unsigned bits = qd_weight_packed_bits(weight);
    if (bits != 0) {
        QD_TRY(qd_buffer_reserve(&cursor->codes, slab.count, err));
        cursor->context->kernels->unpack(bits, weight->format.scheme.dtype.kind == QD_DTYPE_INT, slab.count, codes,
                                         cursor->codes.data);
        codes = cursor->codes.data;
    }
    *out = (qd_tensor){qd_weight_code_element(weight), slab.shape, codes};
    return QD_OK;
}

/* `zero_point->data` is NULL if the scheme's zero points are always 0, since those are not stored. */
static qd_status read_scales(qd_cursor *cursor, size_t set, qd_tensor *scale, qd_tensor *zero_point, qd_error *err)
{
    const qd_weight *weight = &cursor->source.weight;
    const uint8_t *bytes;
    QD_TRY(fetch(cursor, scales_chunk(weight, &cursor->tiling, set), &cursor->stored_scales, &bytes, err));
    *scale = (qd_tensor){QD_F32, set_shape(weight, &cursor->tiling, set), bytes};
    *zero_point = (qd_tensor){qd_dtype_zero_point_element(weight->format.scheme.dtype), scale->shape,
                              qd_weight_zero_point_size(weight) != 0 ? bytes + qd_tensor_size(scale) : NULL};
    const qd_dtype dtype = weight->format.scheme.dtype;
    if (qd_dtype_is_block_scaled(dtype)) {
        QD_TRY(qd_buffer_reserve(&cursor->scales, qd_tensor_size(scale), err));
        scale->data = cursor->scales.data;
        qd_decode_block_scales(cursor->context->kernels, dtype, qd_tensor_count(scale), bytes,
                               (float *)cursor->scales.data);
    }
    return QD_OK;
}

static qd_status read_zero_points(qd_cursor *cursor, size_t set, qd_tensor *out, qd_error *err)
{
    qd_tensor scale;
    QD_TRY(read_scales(cursor, set, &scale, out, err));
    if (!out->data) {
        QD_TRY(qd_buffer_reserve(&cursor->zeros, qd_tensor_size(out), err));
        out->data = memset(cursor->zeros.data, 0, qd_tensor_size(out));
    }
    return QD_OK;
}

/* This runs the plan directly, because qd_dequantize would first spend longer checking codes that quantd itself
 * made. */
static qd_status dequantize(qd_cursor *cursor, const qd_slab *slab, const qd_tensor *codes, float *out, qd_error *err)
{
    const qd_quant_format *format = &cursor->source.weight.format;
    qd_tensor scale, zero_point;
    qd_layout layout;
    QD_TRY(read_scales(cursor, slab->set, &scale, &zero_point, err));
    QD_TRY(qd_format_layout(format, &codes->shape, &layout, err));
    layout.whole = &cursor->tiling.shape;
    layout.start = slab->start;
    qd_plan plan = qd_scheme_codes(&format->scheme);
    plan.step = scale.data;
    /* Such scales have just been decoded into the cursor's own buffer, so they can become the steps there. */
    if (qd_dtype_has_global_scale(format->scheme.dtype))
        qd_block_steps(format, layout.groups, scale.data, (float *)cursor->scales.data);
    if (zero_point.data) {
        QD_TRY(qd_buffer_reserve(&cursor->zeros, layout.groups * sizeof(float), err));
        float *zeros = (float *)cursor->zeros.data;
        cursor->context->kernels->widen(zero_point.element, layout.groups, zero_point.data, zeros);
        plan.zero = zeros;
    }
    /* No worker threads are used, so that the floats are still in this core's cache when the caller reads them. */
    const qd_context alone = {cursor->context->kernels, cursor->context->arena, NULL};
    return qd_plan_dequantize(&(qd_plan_job){&alone, &plan, &layout, "weights"}, codes->data, out, err);
}

static qd_status read_floats(qd_cursor *cursor, size_t index, qd_tensor *out, qd_error *err)
{
    const qd_slab slab = qd_tiling_slab(&cursor->tiling, index);
    qd_tensor codes;
    QD_TRY(read_codes(cursor, index, &codes, err));
    QD_TRY(qd_buffer_reserve(&cursor->floats, slab.count * sizeof(float), err));
    float *floats = (float *)cursor->floats.data;
    *out = (qd_tensor){QD_F32, slab.shape, floats};
    if (!cursor->source.weight.kept)
        return dequantize(cursor, &slab, &codes, floats, err);
    cursor->context->kernels->widen(codes.element, slab.count, codes.data, floats);
    return QD_OK;
}

static qd_status read_bytes(qd_cursor *cursor, qd_chunk chunk, qd_tensor *out, qd_error *err)
{
    const uint8_t *bytes = NULL;
    QD_TRY(fetch(cursor, chunk, &cursor->stored_codes, &bytes, err));
    *out = (qd_tensor){QD_U8, qd_vector_shape(chunk.size), bytes};
    return QD_OK;
}

static qd_status read_part(qd_cursor *cursor, size_t index, qd_tensor *out, qd_error *err)
{
    const qd_weight *weight = &cursor->source.weight;
    qd_tensor unused;
    switch (cursor->view) {
    case QD_VIEW_FLOATS:
        return read_floats(cursor, index, out, err);
    case QD_VIEW_CODES:
        return read_codes(cursor, index, out, err);
    case QD_VIEW_SCALES:
        return read_scales(cursor, index, out, &unused, err);
    case QD_VIEW_ZERO_POINTS:
        return read_zero_points(cursor, index, out, err);
    case QD_VIEW_CODE_BYTES:
        return read_bytes(cursor, codes_chunk(weight, &cursor->tiling, index), out, err);
    case QD_VIEW_SCALE_BYTES:
        return read_bytes(cursor, scales_chunk(weight, &cursor->tiling, index), out, err);
    case QD_VIEW_GLOBAL_SCALE:
        break;
    }
    *out = (qd_tensor){.element = QD_F32, .data = &weight->format.blocks.global_scale};
    return QD_OK;
}

static qd_status refill(qd_cursor *cursor, qd_error *err)
{
    if (cursor->ready.size > 0)
        return QD_OK;
    qd_tensor part;
    QD_TRY(read_part(cursor, cursor->next++, &part, err));
    cursor->ready = (qd_bytes){part.data, qd_tensor_size(&part)};
    return QD_OK;
}

static const uint8_t *consume(qd_cursor *cursor, size_t size)
{
    const uint8_t *bytes = cursor->ready.data;
    cursor->ready = (qd_bytes){bytes + size, cursor->ready.size - size};
    return bytes;
}

/* The size of what read_part gives. */
static size_t part_size(const qd_cursor *cursor, size_t index)
{
    const qd_weight *weight = &cursor->source.weight;
    qd_tensor part = qd_view_tensor(weight, cursor->view);
    switch (cursor->view) {
    case QD_VIEW_FLOATS:
    case QD_VIEW_CODES:
        part.shape = qd_tiling_slab(&cursor->tiling, index).shape;
        break;
    case QD_VIEW_SCALES:
    case QD_VIEW_ZERO_POINTS:
        part.shape = set_shape(weight, &cursor->tiling, index);
        break;
    case QD_VIEW_CODE_BYTES:
        return codes_chunk(weight, &cursor->tiling, index).size;
    case QD_VIEW_SCALE_BYTES:
        return scales_chunk(weight, &cursor->tiling, index).size;
    case QD_VIEW_GLOBAL_SCALE:
        break;
    }
    return qd_tensor_size(&part);
}

qd_status qd_cursor_skip(qd_cursor *cursor, size_t size, qd_error *err)
{
    while (size >= part_size(cursor, cursor->next))
        size -= part_size(cursor, cursor->next++);
    QD_TRY(refill(cursor, err));
    consume(cursor, size);
    return QD_OK;
}

qd_status qd_cursor_read(qd_cursor *cursor, size_t size, void *out, qd_error *err)
{
    for (size_t done = 0; done < size;) {
        QD_TRY(refill(cursor, err));
        const size_t taken = qd_min_size(size - done, cursor->ready.size);
        memcpy((uint8_t *)out + done, consume(cursor, taken), taken);
        done += taken;
    }
    return QD_OK;
}

qd_status qd_cursor_lend(qd_cursor *cursor, size_t size, const void **out, qd_error *err)
{
    QD_TRY(refill(cursor, err));
    if (size <= cursor->ready.size) {
        *out = consume(cursor, size);
        return QD_OK;
    }
    QD_TRY(qd_buffer_reserve(&cursor->gathered, size, err));
    *out = cursor->gathered.data;
    return qd_cursor_read(cursor, size, cursor->gathered.data, err);
}
