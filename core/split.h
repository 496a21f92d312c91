/* Cutting a tensor into parts for the context's workers. */
#ifndef QD_CORE_SPLIT_H
#define QD_CORE_SPLIT_H

#include <string.h>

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

/* Works on one part, which has `count` elements from index `first` on. Returns false if it fails. */
typedef bool qd_part_task(void *argument, size_t part, size_t first, size_t count);

typedef struct qd_split_run {
    qd_split split;
    qd_part_task *task;
    void *argument;
    bool failed[QD_MOST_PARTS];
} qd_split_run;

static inline void qd_run_one_part(void *state, size_t part)
{
    qd_split_run *run = state;
    const size_t first = part * run->split.part_size,
                 count = qd_min_size(run->split.part_size, run->split.count - first);
    run->failed[part] = !run->task(run->argument, part, first, count);
}

/* Runs `task` on every part. Returns where the first part that failed begins, or `split.count` if none did. */
static inline size_t qd_run_split(const qd_workers *workers, qd_split split, qd_part_task *task, void *argument)
{
    qd_split_run run = {.split = split, .task = task, .argument = argument};
    qd_run_parts(workers, split.parts, qd_run_one_part, &run);
    const bool *failed = memchr(run.failed, true, split.parts);
    return failed ? (size_t)(failed - run.failed) * split.part_size : split.count;
}

/* The workers for a matrix product, or NULL for one so small that waking a thread would cost more than it saves. */
static inline const qd_workers *qd_workers_for_product(const qd_context *context, size_t rows, size_t columns,
                                                       size_t depth)
{
    return (double)rows * (double)columns * (double)depth >= 4e6 ? context->workers : NULL;
}

#endif
