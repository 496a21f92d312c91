/* The lower triangle of a square matrix, in little more than half of the square's memory.
 *
 * The rows are kept in strips of QD_STRIP_ROWS. Each strip is a plain row-major matrix that reaches to the end of its
 * square on the diagonal, so OpenBLAS can work on any part of it. What lies above the diagonal has no meaning. */
#ifndef QD_CORE_SOLVER_TRIANGLE_H
#define QD_CORE_SOLVER_TRIANGLE_H

#include "core/arena.h"

enum {
    QD_MAX_INPUTS = 32768, /* The most rows that a triangle has, and so the most inputs that a solved layer has. */
    QD_STRIP_ROWS = 256,
    /* Each row has this many spare floats, since rows that lie a multiple of 1 KiB apart would compete for the same few
     * lines of the cache. */
    QD_STRIP_PADDING = 16,
};

typedef struct qd_triangle {
    size_t size; /* How many rows it has. */
    float *data;
} qd_triangle;

typedef struct qd_strip {
    size_t first; /* The index of its first row. */
    int rows;
    int stride; /* Its rows begin this many floats apart. */
    float *data;
} qd_strip;

static inline size_t qd_strip_count(size_t size)
{
    return qd_divide_up(size, QD_STRIP_ROWS);
}

/* How many floats lie before the strip. Each strip is QD_STRIP_ROWS columns wider than the one before. */
static inline size_t qd_strip_offset(size_t strip)
{
    return strip * QD_STRIP_ROWS * ((strip + 1) * QD_STRIP_ROWS / 2 + QD_STRIP_PADDING);
}

static inline qd_strip qd_triangle_strip(const qd_triangle *triangle, size_t strip)
{
    const size_t first = strip * QD_STRIP_ROWS, rows = qd_min_size(QD_STRIP_ROWS, triangle->size - first);
    return (qd_strip){first, (int)rows, (int)(first + rows + QD_STRIP_PADDING),
                      triangle->data + qd_strip_offset(strip)};
}

/* Row `row` has `row + 1` elements, and ends on the diagonal. */
static inline float *qd_triangle_row(const qd_triangle *triangle, size_t row)
{
    const qd_strip strip = qd_triangle_strip(triangle, row / QD_STRIP_ROWS);
    return strip.data + (row - strip.first) * (size_t)strip.stride;
}

/* `size` is from 1 to QD_MAX_INPUTS. */
static inline size_t qd_triangle_bytes(size_t size)
{
    const size_t last = qd_strip_count(size) - 1;
    return (qd_strip_offset(last) + (size - last * QD_STRIP_ROWS) * (size + QD_STRIP_PADDING)) * sizeof(float);
}

/* Makes a triangle of zeros. */
static inline qd_status qd_triangle_new(qd_arena *arena, size_t size, qd_triangle *out, qd_error *err)
{
    *out = (qd_triangle){size, qd_arena_zeroed(arena, qd_triangle_bytes(size), 1, err)};
    return out->data ? QD_OK : qd_failure(err);
}

#endif
