#include "core/schemes/extremes.h"

#include <math.h>

#include "core/convert.h"
#include "core/split.h"

enum {
    FOLDED_WIDTH = 1024,
    /* Each thread fills extremes of its own, which must then be merged. That is worth it only if every thread gets
     * at least this many elements of each group. */
    LEAST_PER_GROUP = 32,
};

static void clear(size_t groups, float *min, float *max)
{
    for (size_t i = 0; i < groups; i++) {
        min[i] = INFINITY;
        max[i] = -INFINITY;
    }
}

qd_status qd_extremes_init(qd_arena *arena, size_t groups, bool skip_non_finite, qd_extremes *out, qd_error *err)
{
    float *min = qd_arena_alloc(arena, groups, sizeof(float), err);
    float *max = min ? qd_arena_alloc(arena, groups, sizeof(float), err) : NULL;
    if (!max)
        return qd_failure(err);
    clear(groups, min, max);
    *out = (qd_extremes){.min = min, .max = max, .skip_non_finite = skip_non_finite};
    return QD_OK;
}

static inline void merge_group(qd_extremes *into, size_t group, float min, float max)
{
    into->min[group] = min < into->min[group] ? min : into->min[group];
    into->max[group] = max > into->max[group] ? max : into->max[group];
}

/* This and the next two return false if they meet a NaN or an infinity that is not to be skipped. */
static bool add_by_patches(const qd_kernels *kernels, const qd_layout *layout, qd_piece piece, qd_extremes *extremes)
{
    float room[QD_TILE];
    const size_t tile = piece.element == QD_F32 ? piece.count : QD_TILE;
    for (size_t start = 0; start < piece.count; start += tile) {
        const size_t n = qd_min_size(tile, piece.count - start);
        const float *x = qd_floats_at(kernels, piece.element, piece.data, start, n, room);
        for (size_t at = 0; at < n;) {
            const qd_patch patch = qd_layout_patch(layout, piece.first + start + at, n - at);
            if (extremes->skip_non_finite)
                extremes->skipped += kernels->range_skipping(&patch, x + at, extremes->min, extremes->max);
            else if (!kernels->range(&patch, x + at, extremes->min, extremes->max))
                return false;
            at += qd_patch_count(&patch);
        }
    }
    return true;
}

/* The kernels are slow on short rows, such as a last axis of 3. So this reads the tensor as a wide matrix, each of
 * whose columns lies in one group, finds each column's extremes, and then merges the columns of each group. */
static bool add_by_folding(const qd_kernels *kernels, const qd_layout *layout, qd_piece piece, qd_extremes *extremes)
{
    const size_t width = FOLDED_WIDTH / layout->period * layout->period;
    const qd_layout matrix = qd_layout_columns(layout->count, width);
    float min[FOLDED_WIDTH], max[FOLDED_WIDTH];
    clear(FOLDED_WIDTH, min, max);
    qd_extremes columns = {.min = min, .max = max, .skip_non_finite = extremes->skip_non_finite};
    if (!add_by_patches(kernels, &matrix, piece, &columns))
        return false;

    extremes->skipped += columns.skipped;
    for (size_t at = 0; at < width;) {
        const qd_patch patch = qd_layout_patch(layout, at, width - at);
        for (size_t row = 0; row < patch.rows; row++) {
            for (size_t column = 0; column < patch.length; column++, at++)
                merge_group(extremes, qd_patch_group(&patch, row, column), min[at], max[at]);
        }
    }
    return true;
}

static bool add_piece(const qd_kernels *kernels, const qd_layout *layout, qd_piece piece, qd_extremes *extremes)
{
    if (qd_layout_row_length(layout) < QD_SHORT_ROW && layout->period <= FOLDED_WIDTH && piece.count >= QD_TILE)
        return add_by_folding(kernels, layout, piece, extremes);
    return add_by_patches(kernels, layout, piece, extremes);
}

typedef struct shared_work {
    const qd_kernels *kernels;
    const qd_layout *layout;
    qd_piece piece;
    qd_split split;
    qd_extremes extremes[QD_MOST_PARTS];
    bool finite[QD_MOST_PARTS];
} shared_work;

static void add_part(void *argument, size_t part)
{
    shared_work *work = argument;
    const qd_piece piece = qd_piece_slice(work->piece, part * work->split.part_size, qd_part_count(&work->split, part));
    work->finite[part] = add_piece(work->kernels, work->layout, piece, &work->extremes[part]);
}

static qd_status add_in_parts(const qd_context *context, shared_work *work, qd_extremes *extremes, bool *finite,
                              qd_error *err)
{
    qd_arena *scratch QD_SCOPED = qd_arena_sibling(context->arena, err);
    if (!scratch)
        return qd_failure(err);
    const size_t groups = work->layout->groups;
    for (size_t part = 0; part < work->split.parts; part++)
        QD_TRY(qd_extremes_init(scratch, groups, extremes->skip_non_finite, &work->extremes[part], err));
    qd_run_parts(context->workers, work->split.parts, add_part, work);
    for (size_t part = 0; part < work->split.parts; part++) {
        const qd_extremes *found = &work->extremes[part];
        for (size_t group = 0; group < groups; group++)
            merge_group(extremes, group, found->min[group], found->max[group]);
        extremes->skipped += found->skipped;
        *finite = *finite && work->finite[part];
    }
    return QD_OK;
}

qd_status qd_extremes_add(const qd_context *context, const qd_layout *layout, qd_piece piece, const char *field,
                          qd_extremes *extremes, qd_error *err)
{
    if (piece.count == 0)
        return QD_OK;
    const size_t threads = context->workers ? context->workers->threads : 1;
    const size_t worthwhile = piece.count / qd_max_size(layout->groups, 1) / LEAST_PER_GROUP;
    const qd_split split = qd_split_into(piece.count, qd_min_size(threads, worthwhile));

    bool finite = true;
    if (split.parts > 1) {
        shared_work work = {.kernels = context->kernels, .layout = layout, .piece = piece, .split = split};
        QD_TRY(add_in_parts(context, &work, extremes, &finite, err));
    } else {
        finite = add_piece(context->kernels, layout, piece, extremes);
    }
    return finite ? QD_OK : qd_piece_check_finite(context->kernels, &layout->shape, piece, field, err);
}

qd_status qd_extremes_of(const qd_context *context, const qd_layout *layout, const qd_tensor *tensor, const char *field,
                         qd_extremes *out, qd_error *err)
{
    QD_TRY(qd_extremes_init(context->arena, layout->groups, false, out, err));
    for (size_t group = 0; layout->count == 0 && group < layout->groups; group++)
        out->min[group] = out->max[group] = 0;
    return qd_extremes_add(context, layout, qd_whole_piece(tensor), field, out, err);
}
