/* Cutting a tensor into parts for the context's workers. */
#ifndef QD_CORE_SPLIT_H
#define QD_CORE_SPLIT_H

#include "core/kernels/kernels.h"

enum {
    QD_MOST_PARTS = 64,
    QD_LEAST_PART = 1 << 18, /* A smaller part would take less time to compute than a thread takes to wake. */
};

/* Parts start at multiples of QD_TILE, so no two share a byte of packed codes. */
typedef struct qd_split {
    size_t count; /* How many elements all the parts have together. */
    size_t parts;
    size_t part_size;
} qd_split;

static inline qd_split qd_split_into(size_t count, size_t most_parts)
{
    const size_t parts = qd_max_size(1, qd_min_size(qd_min_size(most_parts, QD_MOST_PARTS), count / QD_LEAST_PART));
    const size_t part_size = qd_max_size(1, qd_divide_up(qd_divide_up(count, parts), QD_TILE)) * QD_TILE;
    return (qd_split){count, qd_divide_up(count, part_size), part_size};
}

static inline size_t qd_part_count(const qd_split *split, size_t part)
{
    return qd_min_size(split->part_size, split->count - part * split->part_size);
}

static inline void qd_run_parts(const qd_workers *workers, size_t parts, void (*task)(void *argument, size_t part),
                                void *argument)
{
    if (workers && workers->threads > 1 && parts > 1) {
        workers->run(workers->state, parts, task, argument);
        return;
    }
    for (size_t part = 0; part < parts; part++)
        task(argument, part);
}

/* The workers for a matrix product, or NULL for one so small that waking a thread would cost more than it saves. */
static inline const qd_workers *qd_workers_for_product(const qd_context *context, size_t rows, size_t columns,
                                                       size_t depth)
{
    return (double)rows * (double)columns * (double)depth >= 4e6 ? context->workers : NULL;
}

#endif
