#include "api/weights/upload.h"

#include <string.h>

#include "api/blobs.h"
#include "core/convert.h"
#include "core/kernels/kernels.h"
#include "core/schemes/block_scales.h"
#include "core/schemes/extremes.h"

/* When several slabs share a scale, none of them can be quantized until the last has arrived. They are buffered
 * in memory up to this size. If they are larger, the tensor is spilled to a temporary blob. */
enum { MOST_BUFFERED_BYTES = 16 << 20 };

typedef enum upload_mode {
    MODE_BY_SLAB, /* Each slab is stored as soon as it has arrived. */
    MODE_BUFFERED,
    MODE_SPILLED,
} upload_mode;

typedef struct incoming_tensor {
    qd_weight *weight;
    qd_partners *partners;
    qd_tiling tiling;
    upload_mode mode;
    size_t next_slab, next_set;
    size_t missing_bytes; /* How many bytes of `next_slab` have yet to arrive. */
    qd_arena *arena;      /* Holds `buffered` or `spill`. Freeing it ends the temporary blob's lease. */
    qd_buffer buffered;   /* The elements from index `buffered_from` on. */
    size_t buffered_from;
    qd_blob_writer *spill; /* Writes the unquantized elements to `spill_blob`, one slab in each chunk. */
    int64_t spill_blob;
} incoming_tensor;

struct qd_upload {
    const qd_context *context;
    qd_store *store;
    qd_call *slot_holder;      /* NULL if the upload takes no work slots. */
    float *restored;           /* If not NULL, the current tensor is dequantized into this. */
    const qd_monitor *monitor; /* May be NULL. */
    qd_blob_writer *writer;
    qd_buffer elements; /* The current slab, unless the tensor is buffered. */
    incoming_tensor tensor;
    qd_buffer held; /* An array of the incoming_tensors that have arrived whole, and wait for their partners. */
};

static void end_tensor(qd_upload *upload)
{
    qd_arena_free(upload->tensor.arena);
    upload->tensor = (incoming_tensor){0};
    upload->elements.size = 0;
}

/* Makes a held tensor the current one. The last one in the list fills the gap that it leaves. */
static void resume_tensor(qd_upload *upload, size_t index)
{
    incoming_tensor *held = (incoming_tensor *)upload->held.data;
    upload->held.size -= sizeof *held;
    upload->tensor = held[index];
    held[index] = held[upload->held.size / sizeof *held];
}

static void end_upload(void *state)
{
    qd_upload *upload = state;
    for (end_tensor(upload); upload->held.size > 0; end_tensor(upload))
        resume_tensor(upload, 0);
}

qd_status qd_upload_new(qd_call *call, bool takes_work_slots, qd_upload **out, qd_error *err)
{
    const qd_context *context = &call->context;
    qd_store *store = call->service->store;
    qd_upload *upload = QD_TRY_NEW(qd_arena_alloc(context->arena, 1, sizeof(*upload), err));
    *upload = (qd_upload){.context = context,
                          .store = store,
                          .slot_holder = takes_work_slots ? call : NULL,
                          .elements = {.arena = context->arena},
                          .held = {.arena = context->arena}};
    *out = upload;
    QD_TRY(qd_blob_writer_new(context->arena, store, &upload->writer, err));
    return qd_arena_defer(context->arena, end_upload, upload, err);
}

static size_t slab_size(const incoming_tensor *tensor, size_t slab)
{
    return qd_tiling_slab(&tensor->tiling, slab).count * qd_element_size(tensor->weight->element);
}

/* Whether each slab set can be quantized as soon as it has arrived, and then be forgotten. */
static bool goes_set_by_set(const incoming_tensor *tensor)
{
    return tensor->tiling.levels == 1 && !tensor->partners;
}

static qd_status begin_tensor(qd_upload *upload, qd_weight *weight, qd_partners *partners, qd_error *err)
{
    incoming_tensor *tensor = &upload->tensor;
    tensor->weight = weight;
    tensor->partners = partners;
    const qd_tiling *tiling = &tensor->tiling;
    QD_TRY(qd_weight_tiling(weight, &tensor->tiling, err));
    tensor->missing_bytes = slab_size(tensor, 0);
    if (weight->kept || (tiling->set_count == tiling->slab_count && !partners))
        return QD_OK;
    tensor->arena = tensor->buffered.arena = QD_TRY_NEW(qd_arena_sibling(upload->context->arena, err));
    const qd_slab last =
        qd_tiling_slab(tiling, (goes_set_by_set(tensor) ? qd_tiling_set_size(tiling, 0) : tiling->slab_count) - 1);
    const size_t size = (last.start + last.count) * qd_element_size(weight->element);
    tensor->mode = size <= MOST_BUFFERED_BYTES ? MODE_BUFFERED : MODE_SPILLED;
    if (tensor->mode == MODE_BUFFERED)
        return qd_buffer_reserve(&tensor->buffered, size, err);
    return qd_blob_writer_new(tensor->arena, upload->store, &tensor->spill, err);
}

/* Where the elements of a slab are, while they are in memory. */
static const uint8_t *slab_elements(const qd_upload *upload, size_t slab)
{
    const incoming_tensor *tensor = &upload->tensor;
    if (tensor->mode != MODE_BUFFERED)
        return upload->elements.data;
    const size_t offset = qd_tiling_slab(&tensor->tiling, slab).start - tensor->buffered_from;
    return tensor->buffered.data + offset * qd_element_size(tensor->weight->element);
}

static qd_status read_slab(void *state, size_t slab, const void **elements, qd_error *err)
{
    qd_upload *upload = state;
    const incoming_tensor *tensor = &upload->tensor;
    QD_TRY(qd_check_not_stopped(upload->monitor, err));
    *elements = slab_elements(upload, slab);
    if (tensor->mode != MODE_SPILLED)
        return QD_OK;
    /* This slab passed through the buffer when it arrived, so the buffer is large enough. */
    const qd_chunk chunk = {tensor->spill_blob, (int64_t)slab, slab_size(tensor, slab), upload->elements.data};
    return qd_read_chunk(upload->store, chunk, err);
}

static qd_status write_scales(qd_upload *upload, size_t set, const qd_quantized *quantized, qd_error *err)
{
    qd_weight *weight = upload->tensor.weight;
    const size_t groups = qd_tensor_count(&quantized->scale);
    const size_t scales_size = groups * qd_weight_scale_size(weight),
                 zeros_size = groups * qd_weight_zero_point_size(weight);
    uint8_t *room;
    QD_TRY(
        qd_blob_writer_add(upload->writer, &weight->blob, qd_scales_chunk(set), scales_size + zeros_size, &room, err));
    const qd_dtype dtype = weight->format.scheme.dtype;
    if (qd_dtype_is_block_scaled(dtype))
        qd_encode_block_scales(upload->context->kernels, dtype, groups, quantized->scale.data, room);
    else
        memcpy(room, quantized->scale.data, scales_size);
    memcpy(room + scales_size, quantized->zero_point.data, zeros_size);
    return QD_OK;
}

static qd_status restore_slab(const qd_upload *upload, const qd_slab *slab, const qd_quantized *quantized,
                              qd_error *err)
{
    qd_arena *scratch QD_SCOPED = QD_TRY_NEW(qd_arena_sibling(upload->context->arena, err));
    qd_tensor floats;
    QD_TRY(qd_dequantize_blocks(&(qd_context){upload->context->kernels, scratch, NULL}, quantized,
                                &upload->tensor.weight->format.blocks, &floats, err));
    memcpy(upload->restored + slab->start, floats.data, qd_tensor_size(&floats));
    return QD_OK;
}

static qd_status write_slab(void *state, size_t index, const qd_quantized *quantized, qd_error *err)
{
    qd_upload *upload = state;
    qd_weight *weight = upload->tensor.weight;
    const qd_slab slab = qd_tiling_slab(&upload->tensor.tiling, index);
    qd_advance(upload->monitor, (double)slab.count * QD_ROUNDING_OPERATIONS);
    if (upload->restored)
        QD_TRY(restore_slab(upload, &slab, quantized, err));
    const size_t size = qd_weight_codes_size(weight, slab.count);
    uint8_t *room;
    QD_TRY(qd_blob_writer_add(upload->writer, &weight->blob, qd_codes_chunk(index), size, &room, err));
    if (qd_weight_packed_bits(weight) != 0)
        upload->context->kernels->pack(qd_weight_packed_bits(weight), slab.count, quantized->values.data, room);
    else
        memcpy(room, quantized->values.data, size);
    if (index != qd_tiling_member(&upload->tensor.tiling, slab.set, 0))
        return QD_OK;
    return write_scales(upload, slab.set, quantized, err);
}

static qd_status quantize_slab_set(qd_upload *upload, size_t set, qd_error *err)
{
    qd_weight *weight = upload->tensor.weight;
    const qd_slab_job job = {
        &weight->format, &upload->tensor.tiling, weight->element, weight->method, read_slab, write_slab, upload};
    if (upload->slot_holder)
        QD_TRY(qd_call_begin_work(upload->slot_holder, err));
    const qd_status status = qd_quantize_slab_set(upload->context, &job, set, &weight->report, err);
    if (upload->slot_holder)
        qd_call_end_work(upload->slot_holder);
    return status;
}

static qd_status write_elements(const qd_upload *upload, qd_blob_writer *writer, int64_t *blob, int64_t index,
                                qd_error *err)
{
    uint8_t *room;
    QD_TRY(qd_blob_writer_add(writer, blob, index, upload->elements.size, &room, err));
    memcpy(room, upload->elements.data, upload->elements.size);
    return QD_OK;
}

static qd_status keep_slab(qd_upload *upload, size_t slab, qd_error *err)
{
    qd_weight *weight = upload->tensor.weight;
    const qd_piece piece = {weight->element, upload->elements.data, 0,
                            qd_tiling_slab(&upload->tensor.tiling, slab).count};
    /* An attention mask may rightly hold -infinity, so a kept tensor that is not finite is only listed in the reply,
     * and is not refused. */
    qd_error unused;
    weight->has_non_finite |=
        qd_piece_check_finite(upload->context->kernels, &weight->shape, piece, NULL, &unused) != QD_OK;
    return write_elements(upload, upload->writer, &weight->blob, qd_codes_chunk(slab), err);
}

static qd_status measure_slab(const qd_upload *upload, size_t index, qd_error *err)
{
    qd_weight *weight = upload->tensor.weight;
    const qd_slab slab = qd_tiling_slab(&upload->tensor.tiling, index);
    const qd_piece piece = {weight->element, slab_elements(upload, index), slab.start, slab.count};
    return qd_extend_magnitude(upload->context, &weight->shape, piece, "input", &weight->amax, err);
}

static qd_status take_buffered_slab(qd_upload *upload, size_t index, qd_error *err)
{
    incoming_tensor *tensor = &upload->tensor;
    const qd_slab slab = qd_tiling_slab(&tensor->tiling, index);
    if (!goes_set_by_set(tensor) ||
        index != qd_tiling_member(&tensor->tiling, slab.set, qd_tiling_set_size(&tensor->tiling, slab.set) - 1))
        return QD_OK;
    QD_TRY(quantize_slab_set(upload, tensor->next_set++, err));
    tensor->buffered.size = 0;
    tensor->buffered_from = slab.start + slab.count;
    return QD_OK;
}

static qd_status take_slab(qd_upload *upload, size_t slab, qd_error *err)
{
    incoming_tensor *tensor = &upload->tensor;
    if (!tensor->weight->kept && qd_dtype_has_global_scale(tensor->weight->format.scheme.dtype))
        QD_TRY(measure_slab(upload, slab, err));
    if (tensor->mode == MODE_BUFFERED)
        return take_buffered_slab(upload, slab, err);
    if (tensor->weight->kept)
        QD_TRY(keep_slab(upload, slab, err));
    else if (tensor->mode == MODE_SPILLED)
        QD_TRY(write_elements(upload, tensor->spill, &tensor->spill_blob, (int64_t)slab, err));
    else
        QD_TRY(quantize_slab_set(upload, slab, err));
    upload->elements.size = 0;
    return QD_OK;
}

static qd_status quantize_rest(qd_upload *upload, qd_error *err)
{
    incoming_tensor *tensor = &upload->tensor;
    while (tensor->mode != MODE_BY_SLAB && tensor->next_set < tensor->tiling.set_count)
        QD_TRY(quantize_slab_set(upload, tensor->next_set++, err));
    end_tensor(upload);
    return QD_OK;
}

static qd_status finish_tensor(qd_upload *upload, qd_error *err)
{
    qd_partners *partners = upload->tensor.partners;
    if (upload->tensor.mode == MODE_SPILLED)
        QD_TRY(qd_blob_writer_flush(upload->tensor.spill, err));
    if (partners && !qd_note_partner_measured(partners)) {
        QD_TRY(qd_buffer_append(&upload->held, &upload->tensor, sizeof upload->tensor, err));
        upload->tensor = (incoming_tensor){0};
        return QD_OK;
    }
    QD_TRY(quantize_rest(upload, err));
    for (size_t i = upload->held.size / sizeof(incoming_tensor); partners && i-- > 0;) {
        if (((const incoming_tensor *)upload->held.data)[i].partners != partners)
            continue;
        resume_tensor(upload, i);
        QD_TRY(quantize_rest(upload, err));
    }
    return QD_OK;
}

qd_status qd_upload_add(qd_upload *upload, qd_weight *weight, qd_partners *partners, const void *elements, size_t count,
                        qd_error *err)
{
    incoming_tensor *tensor = &upload->tensor;
    qd_bytes rest = {elements, count * qd_element_size(weight->element)};
    while (rest.size > 0) {
        if (!tensor->weight)
            QD_TRY(begin_tensor(upload, weight, partners, err));
        const size_t taken = qd_min_size(rest.size, tensor->missing_bytes);
        QD_TRY(qd_buffer_append(tensor->mode == MODE_BUFFERED ? &tensor->buffered : &upload->elements, rest.data, taken,
                                err));
        rest = (qd_bytes){rest.data + taken, rest.size - taken};
        tensor->missing_bytes -= taken;
        if (tensor->missing_bytes > 0)
            break;
        QD_TRY(take_slab(upload, tensor->next_slab++, err));
        if (tensor->next_slab == tensor->tiling.slab_count)
            return finish_tensor(upload, err);
        tensor->missing_bytes = slab_size(tensor, tensor->next_slab);
    }
    return QD_OK;
}

qd_status qd_upload_reserve(qd_upload *upload, size_t size, qd_error *err)
{
    return qd_blob_writer_reserve(upload->writer, size, err);
}

qd_status qd_upload_add_whole(qd_upload *upload, qd_weight *weight, const void *elements, float *restored,
                              const qd_monitor *monitor, qd_error *err)
{
    upload->restored = restored;
    upload->monitor = monitor;
    const qd_status status = qd_upload_add(upload, weight, NULL, elements, qd_shape_count(&weight->shape), err);
    upload->restored = NULL;
    upload->monitor = NULL;
    return status;
}

static qd_tensor part_of(const qd_tensor *whole, size_t first, const qd_shape *shape)
{
    return (qd_tensor){whole->element, *shape, (const uint8_t *)whole->data + first * qd_element_size(whole->element)};
}

/* No row of a solved weight is longer than a slab, so the slabs of a set follow each other. */
qd_status qd_upload_add_solved(qd_upload *upload, qd_weight *weight, const qd_quantized *solved, qd_error *err)
{
    _Static_assert((size_t)QD_MAX_INPUTS <= QD_SLAB_ELEMENTS, "a row fits in a slab");
    const qd_tiling *tiling = &upload->tensor.tiling;
    upload->tensor.weight = weight;
    QD_TRY(qd_weight_tiling(weight, &upload->tensor.tiling, err));
    for (size_t index = 0, first_group = 0; index < tiling->slab_count; index++) {
        const qd_slab slab = qd_tiling_slab(tiling, index);
        const qd_shape groups = qd_weight_scale_shape(weight, &slab.shape);
        const qd_quantized part = {.values = part_of(&solved->values, slab.start, &slab.shape),
                                   .scale = part_of(&solved->scale, first_group, &groups),
                                   .zero_point = part_of(&solved->zero_point, first_group, &groups)};
        QD_TRY(write_slab(upload, index, &part, err));
        if (index == qd_tiling_member(tiling, slab.set, qd_tiling_set_size(tiling, slab.set) - 1))
            first_group += qd_shape_count(&groups);
    }
    end_tensor(upload);
    return QD_OK;
}

qd_status qd_upload_publish(qd_upload *upload, qd_txn *txn, const char *session, const qd_weight *weights, size_t count,
                            qd_error *err)
{
    QD_TRY(qd_blob_writer_flush_in(txn, upload->writer, err));
    qd_arena *arena = upload->context->arena;
    qd_record *records = QD_TRY_NEW(qd_arena_alloc(arena, count, sizeof *records, err));
    for (size_t i = 0; i < count; i++)
        QD_TRY(qd_weight_encode(arena, &weights[i], &records[i], err));
    return qd_store_put_records(txn, arena, QD_RECORD_WEIGHT, session, records, count, err);
}
