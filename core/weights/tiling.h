/* Cuts a tensor of any size into slabs that can be quantized one at a time, under any scheme.
 *
 * A slab is a run of elements that is also a box: one index in the outer dimensions, a range in one, and all of the
 * inner ones. As a tensor of the same rank, it takes the whole tensor's scheme unchanged. Slabs that share groups form
 * a set, and no two sets share one. In order, the slabs give the tensor and the sets give its scales. */
#ifndef QD_CORE_WEIGHTS_TILING_H
#define QD_CORE_WEIGHTS_TILING_H

#include "core/tensor.h"
#include "quantd/scheme.h"

typedef struct qd_tiling {
    qd_shape shape;
    size_t slab_count;
    size_t set_count;
    size_t largest_slab;         /* In elements. */
    size_t levels;               /* How many outer dimensions are cut. The last of them is the one with ranges. */
    size_t step;                 /* The longest range. */
    size_t span;                 /* Ranges start anew at each multiple of this, so that none straddles a block. */
    size_t cuts[QD_MAX_RANK];    /* The slabs along each of those dimensions... */
    size_t sharing[QD_MAX_RANK]; /* ...and how many in a row have the same groups. */
} qd_tiling;

typedef struct qd_slab {
    qd_shape shape;
    size_t start; /* The index of its first element in the tensor. */
    size_t count;
    size_t set;
} qd_slab;

/* Slabs of at most `limit` elements. Fails as qd_scheme_scale_shape does. An empty tensor has none. */
qd_status qd_tiling_new(const qd_scheme *scheme, const qd_shape *shape, size_t limit, qd_tiling *out, qd_error *err);

qd_slab qd_tiling_slab(const qd_tiling *tiling, size_t index);

/* How many slabs a set has, and the index of each. */
size_t qd_tiling_set_size(const qd_tiling *tiling, size_t set);
size_t qd_tiling_member(const qd_tiling *tiling, size_t set, size_t member);

#endif
