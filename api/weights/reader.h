/* Reads a stored weight one slab at a time, as floats or as its codes, scales and zero points. */
#ifndef QD_API_WEIGHTS_READER_H
#define QD_API_WEIGHTS_READER_H

#include "api/weights/weight_record.h"

/* One version of a weight. Once opened with its data, it stays readable even if the weight is replaced or deleted,
 * unless the store could not save its lease: see qd_store_lease_record. */
typedef struct qd_weight_source {
    qd_store *store;
    qd_record record;
    qd_weight weight;
    /* The blob's chunks by index, if they are in memory. If this is NULL, they are read from the store under a
     * lease. */
    uint8_t *const *chunks;
} qd_weight_source;

/* A missing weight gives QD_NOT_FOUND. `with_data` lets cursors read the weight until `arena` is freed. Without it only
 * the weight's description is read. */
qd_status qd_weight_open(qd_arena *arena, qd_store *store, const char *session, const char *name, bool with_data,
                         qd_weight_source *out, qd_error *err);

/* Copies all the chunks of an open source into `arena`, in the form that `qd_weight_source.chunks` takes. Those
 * that are not in memory are read from the store, in `txn` unless that is NULL. */
qd_status qd_weight_load(qd_arena *arena, const qd_weight_source *source, qd_txn *txn, uint8_t *const **out,
                         qd_error *err);

/* A view is one of the tensors that can be read from a weight. A kept (unquantized) weight has only the first two. */
typedef enum qd_weight_view {
    QD_VIEW_FLOATS, /* The weight dequantized to float32, or a kept tensor widened to it. */
    QD_VIEW_CODES,  /* The codes, unpacked, or a kept tensor as it was sent. */
    QD_VIEW_SCALES,
    QD_VIEW_ZERO_POINTS,
    QD_VIEW_GLOBAL_SCALE,
    /* For a block-scaled matrix of whole blocks: the bytes as they are stored, which is also how checkpoints hold them.
     */
    QD_VIEW_CODE_BYTES,
    QD_VIEW_SCALE_BYTES,
} qd_weight_view;

/* Gives the element type and the shape of a view. The tensor has no data. */
qd_tensor qd_view_tensor(const qd_weight *weight, qd_weight_view view);

typedef struct qd_cursor qd_cursor; /* Reads the bytes of a view in order. It lives in the context's arena. */

/* Puts a cursor at the start of a view. If `*slot` is NULL this makes one, and otherwise it reuses that cursor and its
 * buffers. `source` is copied. */
qd_status qd_cursor_open(const qd_context *context, const qd_weight_source *source, qd_weight_view view,
                         qd_cursor **slot, qd_error *err);

/* Passes over the first `size` bytes of a cursor that was just opened, and reads only the chunk in which they end. The
 * view must have more. */
qd_status qd_cursor_skip(qd_cursor *cursor, size_t size, qd_error *err);

/* These give the next `size` bytes, and the view must have that many left. The first copies them to `out`. The second
 * gives a pointer that is valid until the cursor's next call. */
qd_status qd_cursor_read(qd_cursor *cursor, size_t size, void *out, qd_error *err);
qd_status qd_cursor_lend(qd_cursor *cursor, size_t size, const void **out, qd_error *err);

#endif
