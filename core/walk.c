#include "core/walk.h"

#include <string.h>

/* A row is filled this many floats at a time, which may write past its end. So each array in `room` is followed by this
 * many spare floats. */
enum { FILL_WIDTH = 4 };

static void spread_patch(const qd_patch *patch, const float *by_group, float *out)
{
    const size_t rows = patch->rows, length = patch->length;
    by_group += patch->group;
    for (size_t row = 0; row < rows; row++, out += length) {
        if (patch->strided) {
            memcpy(out, by_group, length * sizeof(float));
            continue;
        }
        const float value = by_group[row];
        const float copies[FILL_WIDTH] = {value, value, value, value};
        for (size_t column = 0; column < length; column += FILL_WIDTH)
            memcpy(out + column, copies, sizeof copies);
    }
}

static void spread(qd_walk *walk, size_t first, size_t count)
{
    for (size_t at = 0; at < count;) {
        const qd_patch patch = qd_layout_patch(walk->layout, first + at, count - at);
        for (size_t i = 0, start = 0; i < QD_PLAN_ARRAYS; i++) {
            if (walk->source->arrays[i]) {
                spread_patch(&patch, walk->source->arrays[i], walk->room + start + at);
                start += walk->stride;
            }
        }
        at += qd_patch_count(&patch);
    }
}

static size_t capacity(const qd_walk *walk)
{
    return (walk->stride - FILL_WIDTH) / QD_SHORT_ROW * QD_SHORT_ROW;
}

void qd_walk_start(qd_walk *walk, const qd_plan *plan, const qd_layout *layout)
{
    walk->plan = walk->source = plan;
    walk->patches = walk->layout = layout;
    const size_t length = qd_layout_row_length(layout);
    if (length >= QD_SHORT_ROW || layout->count < QD_SHORT_ROW || (length == QD_HALF_ROW && qd_layout_is_rows(layout)))
        return;

    size_t arrays = 0;
    for (size_t i = 0; i < QD_PLAN_ARRAYS; i++)
        arrays += plan->arrays[i] != NULL;
    walk->stride = QD_TILE / qd_max_size(arrays, 1);
    walk->spread = *plan;
    walk->plan = &walk->spread;
    for (size_t i = 0, placed = 0; i < QD_PLAN_ARRAYS; i++) {
        if (plan->arrays[i])
            walk->spread.arrays[i] = walk->room + placed++ * walk->stride;
    }

    walk->patches = NULL;
    if (layout->period <= capacity(walk)) {
        const size_t width = qd_min_size(capacity(walk) / layout->period * layout->period, layout->count);
        walk->patches = &walk->columns;
        walk->columns = qd_layout_columns(layout->count, width);
        spread(walk, 0, width);
    }
}

qd_patch qd_walk_patch(qd_walk *walk, size_t first, size_t limit)
{
    if (walk->patches)
        return qd_layout_patch(walk->patches, first, limit);
    const size_t length = qd_min_size(limit, capacity(walk));
    spread(walk, first, length);
    return (qd_patch){.rows = 1, .length = length, .strided = true};
}
