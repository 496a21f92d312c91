#include "core/layout.h"

#include <assert.h>
#include <string.h>

static bool is_kept(const qd_level *level)
{
    return level->block == 1;
}

static bool is_reduced(const qd_level *level)
{
    return level->groups == 1;
}

/* Adds the next level outwards. To give the kernels longer rows, it is merged into the previous level in two cases
 * (see qd_level for the words): if both are kept, and if the previous one is reduced and this one is not kept. In the
 * second case, each block of the merged level is still one run of memory. */
static void add_level(qd_layout *layout, size_t length, size_t block)
{
    if (length == 1)
        return;
    const qd_level added = {length, block, qd_divide_up(length, block)};
    qd_level *inner = layout->level_count > 0 ? &layout->levels[layout->level_count - 1] : NULL;
    if (inner && ((is_kept(inner) && is_kept(&added)) || (is_reduced(inner) && !is_kept(&added))))
        *inner = (qd_level){inner->length * length, inner->block * block, inner->groups * added.groups};
    else
        layout->levels[layout->level_count++] = added;
}

/* A dimension that its block divides evenly becomes two levels: a reduced one within a block, and a kept one across
 * the blocks. */
static void make_levels(qd_layout *layout)
{
    const size_t *blocks = layout->blocks;
    layout->period = layout->count;
    for (size_t i = layout->shape.rank; layout->count > 0 && i-- > 0;) {
        const size_t length = layout->shape.dims[i];
        if (length % blocks[i] == 0) {
            add_level(layout, blocks[i], blocks[i]);
            add_level(layout, length / blocks[i], 1);
        } else {
            add_level(layout, length, blocks[i]);
        }
    }
    if (layout->level_count > 0 && is_reduced(&layout->levels[layout->level_count - 1]))
        layout->period /= layout->levels[layout->level_count - 1].length;
    while (layout->level_count < 2)
        layout->levels[layout->level_count++] = (qd_level){1, 1, 1};
}

static qd_status mark_axes(const qd_shape *shape, size_t axis_count, const int *axes, bool *marked, qd_error *err)
{
    const int rank = (int)shape->rank;
    for (size_t i = 0; i < axis_count; i++) {
        if (rank == 0)
            return qd_fail(err, QD_INVALID, "axis", "a scalar has no axis; leave out axis and block_size");
        if (axes[i] < -rank || axes[i] >= rank)
            return qd_fail(err, QD_INVALID, "axis", "%d is out of range for a tensor of shape %s; choose from %d to %d",
                           axes[i], qd_shape_text(shape).text, -rank, rank - 1);
        const int axis = axes[i] < 0 ? axes[i] + rank : axes[i];
        if (marked[axis])
            return qd_fail(err, QD_INVALID, "axis", "dimension %d is listed twice; list each once", axis);
        marked[axis] = true;
    }
    return QD_OK;
}

/* Completes a layout that has its `blocks` and its `group_shape`. */
static qd_status finish(qd_layout *layout, const char *field, qd_error *err)
{
    layout->groups = qd_shape_count(&layout->group_shape);
    if (layout->count == 0 && layout->groups > QD_MAX_EMPTY_GROUPS)
        return qd_fail(err, QD_TOO_LARGE, field,
                       "a tensor of shape %s is empty, yet would have %zu scales, and %d is the most; check the shape",
                       qd_shape_text(&layout->shape).text, layout->groups, QD_MAX_EMPTY_GROUPS);
    make_levels(layout);
    return QD_OK;
}

qd_status qd_layout_init(const qd_shape *shape, size_t axis_count, const int *axes, size_t block_size, qd_layout *out,
                         qd_error *err)
{
    QD_TRY(qd_shape_check(shape, "shape", err));
    if (block_size > 0 && axis_count > 1)
        return qd_fail(err, QD_INVALID, "axis", "blocks lie along one axis, and %zu are listed; give one", axis_count);
    bool marked[QD_MAX_RANK] = {false};
    if (block_size > 0 && axis_count == 0)
        QD_TRY(mark_axes(shape, 1, (const int[]){-1}, marked, err));
    else
        QD_TRY(mark_axes(shape, axis_count, axes, marked, err));

    *out = (qd_layout){.shape = *shape, .count = qd_shape_count(shape)};
    size_t *blocks = out->blocks;
    for (size_t i = 0; i < shape->rank; i++) {
        const size_t length = qd_max_size(shape->dims[i], 1);
        if (block_size > 0)
            blocks[i] = marked[i] ? qd_min_size(block_size, length) : 1;
        else
            blocks[i] = marked[i] ? 1 : length;
        if (block_size > 0 || marked[i])
            out->group_shape.dims[out->group_shape.rank++] = qd_divide_up(shape->dims[i], blocks[i]);
    }
    return finish(out, "axis", err);
}

qd_status qd_layout_of_tiles(const qd_shape *shape, const qd_shape *tile, qd_layout *out, qd_error *err)
{
    QD_TRY(qd_shape_check(shape, "shape", err));
    if (tile->rank > shape->rank)
        return qd_fail(err, QD_INVALID, "block_size",
                       "%s tiles the last %zu dimensions, and the tensor has shape %s; list fewer sizes",
                       qd_shape_text(tile).text, tile->rank, qd_shape_text(shape).text);
    *out = (qd_layout){.shape = *shape, .count = qd_shape_count(shape), .group_shape.rank = shape->rank};
    const size_t untiled = shape->rank - tile->rank;
    for (size_t i = 0; i < shape->rank; i++) {
        out->blocks[i] = i < untiled ? 1 : qd_max_size(qd_min_size(tile->dims[i - untiled], shape->dims[i]), 1);
        out->group_shape.dims[i] = qd_divide_up(shape->dims[i], out->blocks[i]);
    }
    return finish(out, "block_size", err);
}

bool qd_layout_is_rows(const qd_layout *layout)
{
    return layout->level_count == 2 && is_reduced(&layout->levels[0]) && is_kept(&layout->levels[1]);
}

qd_layout qd_layout_of_rows(const qd_layout *layout)
{
    const size_t length = layout->levels[0].length;
    qd_layout rows = *layout;
    rows.count /= length;
    rows.period /= length;
    rows.shape = qd_vector_shape(rows.count);
    memmove(rows.levels, rows.levels + 1, (rows.level_count - 1) * sizeof *rows.levels);
    rows.levels[rows.level_count - 1] = (qd_level){1, 1, 1};
    return rows;
}

qd_layout qd_layout_whole(const qd_shape *shape)
{
    qd_layout layout = {.shape = *shape, .count = qd_shape_count(shape), .groups = 1};
    memcpy(layout.blocks, shape->dims, sizeof layout.blocks);
    make_levels(&layout);
    return layout;
}

size_t qd_layout_row_length(const qd_layout *layout)
{
    const qd_level *inner = &layout->levels[0];
    return is_kept(inner) ? inner->length : inner->block;
}

qd_layout qd_layout_columns(size_t count, size_t width)
{
    const size_t rows = qd_divide_up(count, width);
    return (qd_layout){.shape = qd_vector_shape(count),
                       .group_shape = qd_vector_shape(width),
                       .count = count,
                       .groups = width,
                       .period = width,
                       .level_count = 2,
                       .levels = {{width, 1, width}, {rows, rows, 1}}};
}

qd_patch qd_layout_patch(const qd_layout *layout, size_t first, size_t limit)
{
    assert(limit > 0 && first < layout->count);
    const qd_level *inner = &layout->levels[0], *outer = &layout->levels[1];
    const size_t column = first % inner->length, row = first / inner->length % outer->length;

    qd_patch patch = {.rows = 1, .strided = is_kept(inner)};
    for (size_t i = 0, stride = 1; i < layout->level_count && first > 0; i++) {
        const qd_level *level = &layout->levels[i];
        patch.group += first % level->length / level->block * stride;
        stride *= level->groups;
        first /= level->length;
    }

    const size_t whole = qd_layout_row_length(layout);
    patch.length = qd_min_size(qd_min_size(whole - column % whole, inner->length - column), limit);
    if (patch.length < whole)
        return patch;
    if (patch.strided)
        patch.rows = qd_min_size(outer->block - row % outer->block, outer->length - row);
    else if (is_reduced(inner))
        patch.rows = outer->length - row;
    else
        patch.rows = (inner->length - column) / whole;
    patch.rows = qd_min_size(patch.rows, limit / whole);
    return patch;
}
