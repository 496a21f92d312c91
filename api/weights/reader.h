/* Reads stored weights, a slab at a time. */
#ifndef QD_API_WEIGHTS_READER_H
#define QD_API_WEIGHTS_READER_H

#include "api/weights/weight_record.h"

typedef struct qd_chunk {
    int64_t blob;
    int64_t index;
    size_t size; /* Any other is QD_INTERNAL. */
    void *room;
} qd_chunk;

/* In a transaction of its own: one that stayed open would keep the store's log from shrinking. */
qd_status qd_read_chunk(qd_store *store, const qd_chunk *chunk, qd_error *err);

/* One version of a weight, which stays readable even if it is replaced or deleted meanwhile. */
typedef struct qd_weight_source {
    qd_store *store;
    qd_record record;
    qd_weight weight;
    uint8_t *const *chunks; /* By index, if they are in memory. If this is NULL, a hold keeps them in the store. */
} qd_weight_source;

/* Reads the description alone, so the result must not be given to a cursor. QD_NOT_FOUND if there is no such weight. */
qd_status qd_weight_find(qd_arena *arena, qd_store *store, const char *session, const char *name, qd_weight_source *out,
                         qd_error *err);

/* The same, readable for as long as `arena` lasts. */
qd_status qd_weight_open(qd_arena *arena, qd_store *store, const char *session, const char *name, qd_weight_source *out,
                         qd_error *err);

/* Copies all the chunks of an open source into `arena`, for `chunks`. */
qd_status qd_weight_load(qd_arena *arena, const qd_weight_source *source, uint8_t *const **out, qd_error *err);

/* Each is a tensor, read as its bytes. A kept weight has only the first two. */
typedef enum qd_weight_view {
    QD_VIEW_FLOATS, /* Dequantized, or widened, to float32. */
    QD_VIEW_CODES,  /* Not packed; or a kept tensor as it came. */
    QD_VIEW_SCALES,
    QD_VIEW_ZERO_POINTS,
} qd_weight_view;

/* The element and shape of a view, with no data. */
qd_tensor qd_view_tensor(const qd_weight *weight, qd_weight_view view);

typedef struct qd_cursor qd_cursor; /* Lives in the context's arena, and reuses its few MiB from view to view. */

qd_status qd_cursor_new(const qd_context *context, qd_cursor **out, qd_error *err);

/* Goes to the start of a view. `source` is copied. */
qd_status qd_cursor_start(qd_cursor *cursor, const qd_weight_source *source, qd_weight_view view, qd_error *err);

/* Each gives the next `size` bytes, which the view must still have: as a copy, or lent until the next call. */
qd_status qd_cursor_read(qd_cursor *cursor, size_t size, void *out, qd_error *err);
qd_status qd_cursor_lend(qd_cursor *cursor, size_t size, const void **out, qd_error *err);

#endif
