/* Exact sums of float32 values, from which a calibrator gives its means. Nothing is rounded until a mean is read, so
 * the order and the split of the batches cannot change a bit. */
#ifndef QD_CORE_CALIBRATE_SUMS_H
#define QD_CORE_CALIBRATE_SUMS_H

#include "core/convert.h"
#include "core/layout.h"

enum { QD_EXACT_SUM_WORDS = 6 };

/* A signed integer in two's complement, lowest word first, that counts units of 2^-150. Any float32 is a whole number
 * of those, below 2^278, so there is room for QD_MAX_COUNT of them. Memory, the store and the state file all use this
 * form. */
typedef struct qd_exact_sum {
    uint64_t words[QD_EXACT_SUM_WORDS];
} qd_exact_sum;

_Static_assert(sizeof(qd_exact_sum) == 48, "docs/state-file.md gives this size");

void qd_exact_sum_merge(qd_exact_sum *total, const qd_exact_sum *part);

/* Adds each element of `piece`, which must be finite, to the sum of its group. */
void qd_exact_sums_add(const qd_kernels *kernels, const qd_layout *layout, qd_piece piece, qd_exact_sum *sums);

/* The mean of the `count` values that made `sum`. `count` is above 0. */
float qd_exact_sum_mean(const qd_exact_sum *sum, uint64_t count);

#endif
