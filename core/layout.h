/* A layout says which group each element of a tensor belongs to, a group being the elements that share a scale. It also
 * cuts the tensor, in memory order, into patches that a kernel can process in one call. */
#ifndef QD_CORE_LAYOUT_H
#define QD_CORE_LAYOUT_H

#include "core/tensor.h"

/* A tensor of shape [0, 1000000000] takes a few bytes to send, yet could need a billion scales. This is the most groups
 * that an empty tensor may have. */
enum { QD_MAX_EMPTY_GROUPS = 1 << 20 };

/* A level is one dimension, or several neighbouring ones merged. Index i along it belongs to group i / block. A "kept"
 * level has a group for each index (block is 1), and a "reduced" level has a single group (block is its length). */
typedef struct qd_level {
    size_t length;
    size_t block;
    size_t groups;
} qd_level;

/* Groups are numbered in the row-major order of `group_shape`. */
typedef struct qd_layout {
    qd_shape shape;
    qd_shape group_shape; /* The shape of the tensor of scales. */
    size_t count;         /* The number of elements. */
    size_t groups;
    size_t blocks[QD_MAX_RANK]; /* Along each dimension, how many consecutive indices fall in one group. */
    size_t period;              /* Elements this far apart are in the same group. */
    size_t level_count;
    qd_level levels[2 * QD_MAX_RANK]; /* Innermost first; at least two. */
    /* For a slab of a larger tensor, the tensor's shape and the index of the slab's first element in it, so that a
     * plan's errors can say where an element is. NULL and 0 for a whole tensor. */
    const qd_shape *whole;
    size_t start;
} qd_layout;

/* If `block_size` is 0, makes one group for each combination of indices along `axes`. Otherwise each group is a block
 * of that many elements along the one axis given, or along the last axis if none is.
 *
 * Returns QD_INVALID, naming `axis`, if an axis is out of range or repeated. Returns QD_TOO_LARGE if the shape fails
 * qd_shape_check, or is empty and has more than QD_MAX_EMPTY_GROUPS groups. */
qd_status qd_layout_init(const qd_shape *shape, size_t axis_count, const int *axes, size_t block_size, qd_layout *out,
                         qd_error *err);

/* Makes a group of each tile of the shape `tile` over the last dimensions. QD_INVALID, naming `block_size`, if the
 * tensor has too few dimensions. Otherwise it fails as qd_layout_init does. */
qd_status qd_layout_of_tiles(const qd_shape *shape, const qd_shape *tile, qd_layout *out, qd_error *err);

/* Whether the groups simply follow each other in memory, and all have the same length. */
bool qd_layout_is_rows(const qd_layout *layout);

/* The layout of one number for each of a layout's rows, in the same groups. The layout's innermost level must be
 * reduced. */
qd_layout qd_layout_of_rows(const qd_layout *layout);

/* The layout that puts the whole tensor in one group. `shape` must have passed qd_shape_check. */
qd_layout qd_layout_whole(const qd_shape *shape);

/* The layout of `count` elements in rows of `width`, with one group for each column. The last row may be short. */
qd_layout qd_layout_columns(size_t count, size_t width);

/* The length of the rows of this layout's patches (see qd_patch), except where a limit or a partial block makes one
 * shorter. */
size_t qd_layout_row_length(const qd_layout *layout);

/* A patch is `rows * length` consecutive elements in which either each row or each column is one group. */
typedef struct qd_patch {
    size_t rows;
    size_t length;
    size_t group; /* The group of the first element. */
    bool strided; /* If true, column c is in group `group + c`. If false, row r is in group `group + r`. */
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

/* A patch of one row of `n` elements, all in group 0. */
static inline qd_patch qd_single_run(size_t n)
{
    return (qd_patch){.rows = 1, .length = n};
}

#endif
