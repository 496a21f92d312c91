/* How a tensor's elements fall into groups, the sets that share a scale, and how to walk them in memory order. */
#ifndef QD_CORE_LAYOUT_H
#define QD_CORE_LAYOUT_H

#include "core/tensor.h"

/* An empty tensor costs its sender nothing, yet each of its groups needs a scale. */
enum { QD_MAX_EMPTY_GROUPS = 1 << 20 };

/* One dimension, or several neighbours merged. Index i along it is in group i / block: a kept dimension has a block
 * of 1, and a reduced one a block as long as itself. */
typedef struct qd_level {
    size_t length;
    size_t block;
    size_t groups;
} qd_level;

/* Groups are numbered in the row-major order of `group_shape`. */
typedef struct qd_layout {
    qd_shape shape;
    qd_shape group_shape; /* The shape of a scale. */
    size_t count;         /* Elements. */
    size_t groups;
    size_t period; /* Elements this far apart are in the same group. */
    size_t level_count;
    qd_level levels[QD_MAX_RANK + 1]; /* Innermost first; at least two. */
    /* For a slab of a larger tensor, the tensor's shape and the index of the slab's first element in it, so that a
     * plan's errors can say where an element is. NULL and 0 for a whole tensor. */
    const qd_shape *whole;
    size_t start;
} qd_layout;

/* Keeps `axes`; or, if `block_size` is not 0, makes blocks along the one axis, or the last if there is none.
 * QD_INVALID, naming `axis`, if one is out of range or repeated. QD_TOO_LARGE if the shape fails qd_shape_check, or is
 * empty and yet has too many groups. */
qd_status qd_layout_init(const qd_shape *shape, size_t axis_count, const int *axes, size_t block_size, qd_layout *out,
                         qd_error *err);

/* One group. `shape` must have passed qd_shape_check. */
qd_layout qd_layout_whole(const qd_shape *shape);

/* `count` elements as rows of `width`, the last perhaps short, with one group for each column. */
qd_layout qd_layout_columns(size_t count, size_t width);

/* The length of a whole row of the layout's patches. */
size_t qd_layout_row_length(const qd_layout *layout);

/* `rows * length` elements that follow each other in memory. */
typedef struct qd_patch {
    size_t rows;
    size_t length;
    size_t group; /* Of the first element. */
    bool strided; /* If so, column c is in `group + c`. If not, row r is in `group + r`. */
} qd_patch;

/* The largest patch that starts at element `first` and has at most `limit` elements, which must be at least 1.
 *
 *     for (size_t at = first; at < end; at += qd_patch_count(&patch))
 *         patch = qd_layout_patch(layout, at, end - at);
 */
qd_patch qd_layout_patch(const qd_layout *layout, size_t first, size_t limit);

static inline size_t qd_patch_count(const qd_patch *patch)
{
    return patch->rows * patch->length;
}

static inline size_t qd_patch_group(const qd_patch *patch, size_t row, size_t column)
{
    return patch->group + (patch->strided ? column : row);
}

/* `n` elements of group 0. */
static inline qd_patch qd_single_run(size_t n)
{
    return (qd_patch){.rows = 1, .length = n};
}

#endif
