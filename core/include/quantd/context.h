/* What a computation runs on: a table of kernels, an arena and, if there are any, other threads. */
#ifndef QUANTD_CONTEXT_H
#define QUANTD_CONTEXT_H

#include <stddef.h>

#include "quantd/arena.h"

/* The loops for one instruction set. Constant, so any thread may share one. All tables give the same bits. */
typedef struct qd_kernels qd_kernels;

/* The fastest table that this CPU runs. */
QD_API const qd_kernels *qd_kernels_best(void);

/* The table called `name`, such as "scalar" or "avx2". QD_INVALID if there is none, or this CPU cannot run it. */
QD_API qd_status qd_kernels_find(const char *name, const qd_kernels **out, qd_error *err);

QD_API const char *qd_kernels_name(const qd_kernels *kernels);

/* Threads that a large tensor may be split over. The split never changes a result. */
typedef struct qd_workers {
    size_t threads; /* How many tasks can run at once, the caller's included. */
    /* Calls `task(argument, i)` for every i below `count`, in any order, and returns when all have ended. */
    void (*run)(void *state, size_t count, void (*task)(void *argument, size_t index), void *argument);
    void *state;
} qd_workers;

typedef struct qd_context {
    const qd_kernels *kernels; /* Never NULL: use qd_kernels_best(). */
    qd_arena *arena;           /* Owns every result. */
    const qd_workers *workers; /* NULL for the calling thread alone. */
} qd_context;

#endif
