#include "api/moments/batch.h"

static void free_sums(void *state)
{
    qd_moments_batches *batches = state;
    qd_arena_free(batches->context.arena);
    batches->context.arena = NULL;
}

qd_status qd_moments_batch_begin(qd_moments_batches *batches, const qd_shape *shape, qd_error *err)
{
    const qd_call *call = batches->call;
    if (!batches->blobs) {
        QD_TRY(qd_arena_defer(call->context.arena, free_sums, batches, err));
        QD_TRY(qd_blob_writer_new(call->context.arena, call->service->store, &batches->blobs, err));
    }
    qd_arena *own = QD_TRY_NEW(qd_arena_sibling(call->context.arena, err));
    batches->context = (qd_context){call->context.kernels, own, call->context.workers};
    QD_TRY(qd_triangle_new(batches->context.arena, shape->dims[shape->rank - 1], &batches->sums, err));
    return qd_gram_begin(&batches->gram, &batches->context, &batches->sums, qd_shape_count(shape), err);
}

/* Adds the moments of the buffered rows to the sums. A work slot is held for one such product at a time, and not while
 * the call waits for its client. A small product takes none. */
static qd_status multiply(qd_moments_batches *batches, qd_error *err)
{
    enum { LITTLE_WORK = 1 << 22 };
    const bool is_heavy = batches->takes_work_slots && batches->gram.count * batches->sums.size >= LITTLE_WORK;
    if (is_heavy)
        QD_TRY(qd_call_begin_work(batches->call, err));
    qd_gram_flush(&batches->gram);
    if (is_heavy)
        qd_call_end_work(batches->call);
    return QD_OK;
}

qd_status qd_moments_batch_add(qd_moments_batches *batches, qd_piece piece, qd_error *err)
{
    while (piece.count > 0)
        if (qd_gram_take(&batches->gram, &piece))
            QD_TRY(multiply(batches, err));
    return QD_OK;
}

qd_status qd_moments_batch_end(qd_moments_batches *batches, qd_stored_moments *out, qd_error *err)
{
    QD_TRY(multiply(batches, err));
    qd_moments_writer *writer;
    out->inputs = batches->sums.size;
    QD_TRY(qd_moments_writer_new(batches->context.arena, batches->context.kernels, batches->blobs, out, &writer, err));
    for (size_t row = 0; row < out->inputs; row++)
        QD_TRY(qd_moments_write(writer, qd_triangle_row(&batches->sums, row), row + 1, err));
    free_sums(batches);
    return QD_OK;
}
