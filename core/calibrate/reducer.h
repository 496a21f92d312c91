/* Reduces batches to summaries as their elements arrive, one batch after the other. */
#ifndef QD_CORE_CALIBRATE_REDUCER_H
#define QD_CORE_CALIBRATE_REDUCER_H

#include "core/calibrate/summary.h"
#include "core/schemes/extremes.h"

/* Start from `{.context = context}`. After a failure it must not be used again. */
typedef struct qd_reducer {
    const qd_context *context;
    const qd_calibrator_settings *settings;
    const char *field;
    qd_layout layout;
    qd_extremes extremes;
    size_t taken; /* How many elements of this batch have been added. */
    qd_tally tally;
    qd_exact_sum *sums; /* NULL unless the method keeps sums. */
} qd_reducer;

/* The layout of a batch of `shape`, whose groups are its channels. QD_INVALID for a wrong axis, or one of length 0. */
qd_status qd_batch_layout(const qd_scheme *scheme, const qd_shape *shape, qd_layout *out, qd_error *err);

/* `settings` and `field`, which names the batch in errors and may be NULL, are borrowed until the batch ends. */
qd_status qd_reducer_begin(qd_reducer *reducer, const qd_calibrator_settings *settings, const qd_shape *shape,
                           const char *field, qd_error *err);

/* Takes the batch's next `count` elements. */
qd_status qd_reducer_add(qd_reducer *reducer, qd_element element, const void *elements, size_t count, qd_error *err);

/* Ends a batch whose elements have all come. `out` lives in the context's arena. */
qd_status qd_reducer_end(qd_reducer *reducer, qd_summary *out, qd_error *err);

/* Begins, adds and ends in one call, for a batch that is in memory. */
qd_status qd_reduce(const qd_context *context, const qd_calibrator_settings *settings, const qd_tensor *batch,
                    const char *field, qd_summary *out, qd_error *err);

#endif
