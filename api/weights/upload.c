#include "api/weights/upload.h"

#include <string.h>

#include "api/blobs/blob_writer.h"
#include "api/weights/reader.h"
#include "core/kernels/kernels.h"

/* A tensor whose groups reach across slabs waits for its end in memory up to this size, and else in the store. */
enum { HELD_BYTES = 16 << 20 };

typedef enum intake {
    INTAKE_BY_SLAB, /* Each slab is stored as soon as it is whole. */
    INTAKE_HELD,
    INTAKE_SPILLED,
} intake;

/* The tensor that is arriving. */
typedef struct arrival {
    qd_weight *weight;
    qd_tiling tiling;
    intake intake;
    size_t next_slab;
    size_t missing_bytes; /* Of that slab. */
    qd_arena *spill_arena;
    qd_blob_writer *spill; /* Its elements as they came, a slab to a chunk. */
    int64_t spill_blob;
} arrival;

struct qd_upload {
    const qd_context *context;
    qd_store *store;
    const qd_host *host;
    qd_blob_writer *staging;
    qd_buffer elements; /* One slab, or with INTAKE_HELD all so far. */
    arrival tensor;
};

/* Lets the sweeper have the spilled elements while the rest of a checkpoint is still arriving. */
static void end_arrival(void *state)
{
    qd_upload *upload = state;
    qd_arena_free(upload->tensor.spill_arena);
    upload->tensor = (arrival){0};
    upload->elements.size = 0;
}

qd_status qd_upload_new(const qd_context *context, qd_store *store, const qd_host *host, qd_upload **out, qd_error *err)
{
    qd_upload *upload = qd_arena_alloc(context->arena, 1, sizeof(*upload), err);
    if (!upload)
        return qd_failure(err);
    *upload = (qd_upload){.context = context, .store = store, .host = host, .elements = {.arena = context->arena}};
    *out = upload;
    QD_TRY(qd_blob_writer_new(context->arena, store, &upload->staging, err));
    return qd_arena_defer(context->arena, end_arrival, upload, err);
}

static size_t slab_size(const arrival *tensor, size_t slab)
{
    return qd_tiling_slab(&tensor->tiling, slab).count * qd_element_size(tensor->weight->element);
}

static qd_status begin_arrival(qd_upload *upload, qd_weight *weight, qd_error *err)
{
    arrival *tensor = &upload->tensor;
    tensor->weight = weight;
    QD_TRY(qd_weight_tiling(weight, &tensor->tiling, err));
    tensor->missing_bytes = slab_size(tensor, 0);
    if (weight->kept || tensor->tiling.set_count == tensor->tiling.slab_count)
        return QD_OK;
    tensor->intake = qd_weight_measure(weight).original <= HELD_BYTES ? INTAKE_HELD : INTAKE_SPILLED;
    if (tensor->intake == INTAKE_HELD)
        return QD_OK;
    tensor->spill_arena = qd_arena_sibling(upload->context->arena, err);
    if (!tensor->spill_arena)
        return qd_failure(err);
    return qd_blob_writer_new(tensor->spill_arena, upload->store, &tensor->spill, err);
}

static qd_status read_slab(void *state, size_t slab, const void **elements, qd_error *err)
{
    qd_upload *upload = state;
    const arrival *tensor = &upload->tensor;
    size_t offset = 0;
    if (tensor->intake == INTAKE_HELD)
        offset = qd_tiling_slab(&tensor->tiling, slab).start * qd_element_size(tensor->weight->element);
    *elements = upload->elements.data + offset;
    if (tensor->intake != INTAKE_SPILLED)
        return QD_OK;
    /* The buffer has held this slab before, so it is large enough. */
    const qd_chunk chunk = {tensor->spill_blob, (int64_t)slab, slab_size(tensor, slab), upload->elements.data};
    return qd_read_chunk(upload->store, &chunk, err);
}

static qd_status write_scales(qd_upload *upload, size_t set, const qd_quantized *quantized, qd_error *err)
{
    qd_weight *weight = upload->tensor.weight;
    const size_t scales_size = qd_tensor_size(&quantized->scale);
    const size_t zeros_size = qd_tensor_count(&quantized->scale) * qd_weight_zero_point_size(weight);
    uint8_t *room;
    QD_TRY(
        qd_blob_writer_add(upload->staging, &weight->blob, qd_scales_chunk(set), scales_size + zeros_size, &room, err));
    memcpy(room, quantized->scale.data, scales_size);
    memcpy(room + scales_size, quantized->zero_point.data, zeros_size);
    return QD_OK;
}

static qd_status write_slab(void *state, size_t index, const qd_quantized *quantized, qd_error *err)
{
    qd_upload *upload = state;
    qd_weight *weight = upload->tensor.weight;
    const qd_slab slab = qd_tiling_slab(&upload->tensor.tiling, index);
    const size_t size = qd_weight_codes_size(weight, slab.count);
    uint8_t *room;
    QD_TRY(qd_blob_writer_add(upload->staging, &weight->blob, qd_codes_chunk(index), size, &room, err));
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
        &weight->scheme, &upload->tensor.tiling, weight->element, weight->method, read_slab, write_slab, upload};
    const qd_host *host = upload->host;
    if (host)
        QD_TRY(host->take_work_slot(host->state, err));
    const qd_status status = qd_quantize_slab_set(upload->context, &job, set, &weight->report, err);
    if (host)
        host->release_work_slot(host->state);
    return status;
}

static qd_status stage_elements(const qd_upload *upload, qd_blob_writer *staging, int64_t *blob, int64_t index,
                                qd_error *err)
{
    uint8_t *room;
    QD_TRY(qd_blob_writer_add(staging, blob, index, upload->elements.size, &room, err));
    memcpy(room, upload->elements.data, upload->elements.size);
    return QD_OK;
}

static qd_status take_slab(qd_upload *upload, size_t slab, qd_error *err)
{
    arrival *tensor = &upload->tensor;
    if (tensor->intake == INTAKE_HELD)
        return QD_OK;
    if (tensor->weight->kept)
        QD_TRY(stage_elements(upload, upload->staging, &tensor->weight->blob, qd_codes_chunk(slab), err));
    else if (tensor->intake == INTAKE_SPILLED)
        QD_TRY(stage_elements(upload, tensor->spill, &tensor->spill_blob, (int64_t)slab, err));
    else
        QD_TRY(quantize_slab_set(upload, slab, err));
    upload->elements.size = 0;
    return QD_OK;
}

static qd_status finish_arrival(qd_upload *upload, qd_error *err)
{
    const arrival *tensor = &upload->tensor;
    if (tensor->intake == INTAKE_SPILLED)
        QD_TRY(qd_blob_writer_flush(tensor->spill, err));
    if (tensor->intake != INTAKE_BY_SLAB)
        for (size_t set = 0; set < tensor->tiling.set_count; set++)
            QD_TRY(quantize_slab_set(upload, set, err));
    end_arrival(upload);
    return QD_OK;
}

qd_status qd_upload_add(qd_upload *upload, qd_weight *weight, const void *elements, size_t count, qd_error *err)
{
    arrival *tensor = &upload->tensor;
    qd_bytes rest = {elements, count * qd_element_size(weight->element)};
    while (rest.size > 0) {
        if (!tensor->weight)
            QD_TRY(begin_arrival(upload, weight, err));
        const size_t taken = qd_min_size(rest.size, tensor->missing_bytes);
        QD_TRY(qd_buffer_append(&upload->elements, rest.data, taken, err));
        rest = (qd_bytes){rest.data + taken, rest.size - taken};
        tensor->missing_bytes -= taken;
        if (tensor->missing_bytes > 0)
            break;
        QD_TRY(take_slab(upload, tensor->next_slab++, err));
        if (tensor->next_slab == tensor->tiling.slab_count)
            return finish_arrival(upload, err);
        tensor->missing_bytes = slab_size(tensor, tensor->next_slab);
    }
    return QD_OK;
}

qd_status qd_upload_publish(qd_upload *upload, qd_txn *txn, const char *session, const qd_weight *weights, size_t count,
                            qd_error *err)
{
    QD_TRY(qd_blob_writer_flush_in(upload->staging, txn, err));
    for (size_t i = 0; i < count; i++) {
        qd_record record;
        QD_TRY(qd_weight_encode(upload->context->arena, &weights[i], &record, err));
        QD_TRY(qd_store_put_record(txn, QD_RECORD_WEIGHT, session, &record, err));
    }
    return QD_OK;
}
