/* Hands a tensor to the kernels in patches that are long enough for them.
 *
 * Where the layout's own rows are short, such as blocks of 4 or a last axis of 3, the plan's arrays are spread out to
 * one value an element, and a stretch of the tensor then runs as one strided row. */
#ifndef QD_CORE_WALK_H
#define QD_CORE_WALK_H

#include "core/kernels/kernels.h"

/* Do not copy one: it points into itself. */
typedef struct qd_walk {
    const qd_plan *plan; /* The one to give the kernels. */

    const qd_plan *source;
    const qd_layout *layout;
    enum { QD_WALK_DIRECT, QD_WALK_SPREAD_ONCE, QD_WALK_SPREAD_EACH } mode;
    size_t stride; /* Between arrays in `room`. */
    qd_layout columns;
    qd_plan spread;
    float room[QD_TILE];
} qd_walk;

void qd_walk_start(qd_walk *walk, const qd_plan *plan, const qd_layout *layout);

/* As qd_layout_patch, but the groups are those of `walk->plan`, and hold until the next call. */
qd_patch qd_walk_patch(qd_walk *walk, size_t first, size_t limit);

#endif
