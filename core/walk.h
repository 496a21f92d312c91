/* Cuts a tensor into patches whose rows are long enough for the vector kernels.
 *
 * Some layouts have short rows, such as blocks of 4 or a last axis of 3. For those, the plan's arrays are "spread":
 * each group's value is copied once for each of its elements, so scales a, b with blocks of 4 become a a a a b b b b.
 * Many short rows can then run as one long strided row. */
#ifndef QD_CORE_WALK_H
#define QD_CORE_WALK_H

#include "core/kernels/kernels.h"

/* A qd_walk holds pointers to its own members, so it must not be copied. */
typedef struct qd_walk {
    const qd_plan *plan; /* The plan to pass to the kernels: `source`, or `spread` if the rows are short. */

    const qd_plan *source;
    const qd_layout *layout;
    /* The layout that patches are cut from: `layout`, or `columns` if the pattern of groups repeats soon enough to be
     * spread once for all patches. NULL if it must be spread for each patch. */
    const qd_layout *patches;
    size_t stride; /* The distance between the spread arrays in `room`, in floats. */
    qd_layout columns;
    qd_plan spread;
    float room[QD_TILE];
} qd_walk;

void qd_walk_start(qd_walk *walk, const qd_plan *plan, const qd_layout *layout);

/* Like qd_layout_patch, but the patch's groups index the arrays of `walk->plan`, which the next call may overwrite. */
qd_patch qd_walk_patch(qd_walk *walk, size_t first, size_t limit);

#endif
