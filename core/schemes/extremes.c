#include "core/schemes/extremes.h"

#include <math.h>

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
    float *min = QD_TRY_NEW(qd_arena_alloc(arena, groups, sizeof(float), err));
    float *max = QD_TRY_NEW(qd_arena_alloc(arena, groups, sizeof(float), err));
    clear(groups, min, max);
    *out = (qd_extremes){.min = min, .max = max, .skip_non_finite = skip_non_finite};
    return QD_OK;
}

static inline void merge_group(qd_extremes *into, size_t group, float min, float max)
{
    into->min[group] = min < into->min[group] ? min : into->min[group];
    into->max[group] = max > into->max[group] ? max : into->max[group];
}

/* This function, add_by_folding and add_part return false if they meet a NaN or an infinity that is not to be
 * skipped. */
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

typedef struct shared_work {
    const qd_kernels *kernels;
    const qd_layout *layout;
    qd_piece piece;
    qd_extremes *extremes; /* One for each part. */
} shared_work;

static bool add_part(void *argument, size_t part, size_t first, size_t count)
{
    const shared_work *work = argument;
    const qd_layout *layout = work->layout;
    const qd_piece piece = qd_piece_slice(work->piece, first, count);
    if (qd_layout_row_length(layout) < QD_SHORT_ROW && layout->period <= FOLDED_WIDTH && count >= QD_TILE)
        return add_by_folding(work->kernels, layout, piece, &work->extremes[part]);
    return add_by_patches(work->kernels, layout, piece, &work->extremes[part]);
}

qd_status qd_extremes_add(const qd_context *context, const qd_layout *layout, qd_piece piece, const char *field,
                          qd_extremes *extremes, qd_error *err)
{
    const size_t threads = context->workers ? context->workers->threads : 1;
    const size_t worthwhile = piece.count / qd_max_size(layout->groups, 1) / LEAST_PER_GROUP;
    const qd_split split = qd_split_into(piece.count, qd_min_size(threads, worthwhile));

    /* The first part extends the caller's arrays, and each other part gets arrays of its own. */
    qd_extremes found[QD_MOST_PARTS];
    found[0] = *extremes;
    qd_arena *scratch QD_SCOPED = split.parts > 1 ? QD_TRY_NEW(qd_arena_sibling(context->arena, err)) : NULL;
    for (size_t part = 1; part < split.parts; part++)
        QD_TRY(qd_extremes_init(scratch, layout->groups, extremes->skip_non_finite, &found[part], err));
    if (qd_run_split(context->workers, split, add_part, &(shared_work){context->kernels, layout, piece, found}) <
        piece.count)
        return qd_piece_check_finite(context->kernels, &layout->shape, piece, field, err);

    *extremes = found[0];
    for (size_t part = 1; part < split.parts; part++) {
        for (size_t group = 0; group < layout->groups; group++)
            merge_group(extremes, group, found[part].min[group], found[part].max[group]);
        extremes->skipped += found[part].skipped;
    }
    return QD_OK;
}

qd_status qd_extremes_of(const qd_context *context, const qd_layout *layout, const qd_tensor *tensor, const char *field,
                         qd_extremes *out, qd_error *err)
{
    QD_TRY(qd_extremes_init(context->arena, layout->groups, false, out, err));
    for (size_t group = 0; layout->count == 0 && group < layout->groups; group++)
        out->min[group] = out->max[group] = 0;
    return qd_extremes_add(context, layout, qd_whole_piece(tensor), field, out, err);
}

typedef struct magnitude_work {
    const qd_kernels *kernels;
    const qd_tensor *tensor;
    size_t length;
    qd_split split;
    float *amax;
    float largest[QD_MOST_PARTS];
} magnitude_work;

/* The parts are taken from the last to the first, so that the start of a large tensor is still in the cache when it is
 * quantized. */
static bool find_magnitudes(void *argument, size_t part, size_t first, size_t count)
{
    magnitude_work *work = argument;
    first = (work->split.parts - 1 - part) * work->split.part_size;
    count = qd_min_size(work->split.part_size, work->split.count - first);
    float room[QD_TILE];
    const size_t tile = work->tensor->element == QD_F32 ? count : QD_TILE;
    for (size_t at = first; at < first + count; at += tile) {
        const size_t n = qd_min_size(tile, first + count - at);
        const float *x = qd_floats_at(work->kernels, work->tensor->element, work->tensor->data, at, n, room);
        if (!work->kernels->magnitudes(n / work->length, work->length, x, work->amax + at / work->length))
            return false;
    }
    const qd_patch rows = qd_single_run(count / work->length);
    float least = 0;
    return work->kernels->range(&rows, work->amax + first / work->length, &least, &work->largest[part]);
}

bool qd_row_magnitudes(const qd_context *context, const qd_tensor *tensor, size_t length, float *amax, float *largest)
{
    magnitude_work work = {
        context->kernels, tensor, length, qd_split_into(qd_tensor_count(tensor), QD_MOST_PARTS), amax, {0}};
    const bool is_finite = qd_run_split(context->workers, work.split, find_magnitudes, &work) == work.split.count;
    *largest = 0;
    for (size_t part = 0; part < work.split.parts; part++)
        *largest = fmaxf(*largest, work.largest[part]);
    return is_finite;
}

static qd_status magnitudes_by_extremes(const qd_context *context, const qd_layout *layout, const qd_tensor *tensor,
                                        const char *field, float **out, qd_error *err)
{
    qd_extremes extremes;
    QD_TRY(qd_extremes_of(context, layout, tensor, field, &extremes, err));
    for (size_t group = 0; group < layout->groups; group++)
        extremes.max[group] = fmaxf(fabsf(extremes.min[group]), fabsf(extremes.max[group]));
    *out = extremes.max;
    return QD_OK;
}

/* The kernel for magnitudes is much faster than that for ranges on short rows. Where several rows form a group, as in a
 * tile, their magnitudes are reduced in a second step. */
qd_status qd_magnitudes_of(const qd_context *context, const qd_layout *layout, const qd_tensor *tensor,
                           const char *field, float **out, qd_error *err)
{
    enum { LONGEST_ROW = 256 };
    const size_t length = layout->levels[0].length;
    if (layout->levels[0].groups != 1 || length % QD_HALF_ROW != 0 || LONGEST_ROW % length != 0)
        return magnitudes_by_extremes(context, layout, tensor, field, out, err);
    const qd_layout rows = qd_layout_of_rows(layout);
    *out = QD_TRY_NEW(qd_arena_alloc(context->arena, rows.count, sizeof **out, err));
    if (!qd_row_magnitudes(context, tensor, length, *out, &(float){0}))
        return qd_tensor_check_finite(context, tensor, field, err);
    if (qd_layout_is_rows(layout))
        return QD_OK;
    return magnitudes_by_extremes(context, &rows, &(qd_tensor){QD_F32, rows.shape, *out}, field, out, err);
}

qd_status qd_extend_magnitude(const qd_context *context, const qd_shape *shape, qd_piece piece, const char *field,
                              float *amax, qd_error *err)
{
    const qd_layout whole = qd_layout_whole(shape);
    float min = 0, max = 0;
    QD_TRY(qd_extremes_add(context, &whole, piece, field, &(qd_extremes){.min = &min, .max = &max}, err));
    *amax = fmaxf(*amax, fmaxf(fabsf(min), max));
    return QD_OK;
}
