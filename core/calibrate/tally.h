/* Counts values into a histogram. One tally serves any number of tensors, one after the other. */
#ifndef QD_CORE_CALIBRATE_TALLY_H
#define QD_CORE_CALIBRATE_TALLY_H

#include "core/calibrate/histogram.h"
#include "core/schemes/extremes.h"

/* Up to this many values are kept in a list and sorted, which is quicker than scanning all the counters for them. */
enum { QD_TALLY_FEW = 256 };

/* Start from a zeroed struct. */
typedef struct qd_tally {
    uint32_t *counters; /* One for each bucket. They are allocated when first needed. */
    uint64_t counted;   /* How many values have been counted in `counters`. */
    uint32_t few[QD_TALLY_FEW];
    size_t few_count;
    uint64_t zeros;
    qd_histogram spilled; /* What was moved out of `counters` before they could overflow. */
    qd_buffer room;
} qd_tally;

/* NaN and infinities are left out. The context's arena must be the same for every call on one tally. */
qd_status qd_tally_add(const qd_context *context, qd_tally *tally, qd_piece piece, qd_error *err);

/* Gives what has been counted, and leaves the tally empty. */
qd_status qd_tally_take(qd_arena *arena, qd_tally *tally, qd_histogram *out, qd_error *err);

#endif
