/* Cuts a tensor of any size into slabs that can be quantized one at a time. docs/architecture.md has an example.
 *
 * A slab is contiguous in memory: it has one index in each outer dimension, a range of indices in the next, and the
 * whole of the inner ones. It keeps the tensor's rank, so the tensor's scheme applies to it unchanged.
 *
 * A group spreads over several slabs if its elements do not lie together in one, as with a very long row, or a column
 * of a large matrix. Slabs that share groups form a slab set, and no group is in two sets. The slabs in order make up
 * the tensor, and the sets in order make up its scales. */
#ifndef QD_CORE_WEIGHTS_TILING_H
#define QD_CORE_WEIGHTS_TILING_H

#include "core/schemes/quant_format.h"

typedef struct qd_tiling {
    qd_shape shape;
    size_t slab_count;
    size_t set_count;
    /* How many outer dimensions are cut. The last of them is cut into ranges, and the others into single indices. */
    size_t levels;
    size_t step; /* How many indices a range has, unless it is cut short. */
    /* A new range starts at each multiple of this, so that a slab never has parts of two groups along that
     * dimension. */
    size_t span;
    size_t cuts[QD_MAX_RANK];    /* How many pieces each cut dimension has. */
    size_t sharing[QD_MAX_RANK]; /* How many neighbouring pieces of each have the same groups. */
} qd_tiling;

typedef struct qd_slab {
    qd_shape shape;
    size_t start; /* The index of its first element in the tensor. */
    size_t count;
    size_t set;
} qd_slab;

/* Plans slabs of at most `limit` elements. An empty tensor has none. Fails as qd_format_check and qd_format_layout do.
 */
qd_status qd_tiling_new(const qd_quant_format *format, const qd_shape *shape, size_t limit, qd_tiling *out,
                        qd_error *err);

qd_slab qd_tiling_slab(const qd_tiling *tiling, size_t index);

/* How many slabs a set has, and the index among all slabs of each `member` of the set. */
size_t qd_tiling_set_size(const qd_tiling *tiling, size_t set);
size_t qd_tiling_member(const qd_tiling *tiling, size_t set, size_t member);

#endif
