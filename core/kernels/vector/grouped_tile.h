/* What the integer and the float product with weights in groups share. Each works on a register tile: a few rows by a
 * few vectors of columns, whose sums stay in registers. Its size is a constant wherever these functions are inlined. */
#ifndef QD_CORE_KERNELS_VECTOR_GROUPED_TILE_H
#define QD_CORE_KERNELS_VECTOR_GROUPED_TILE_H

#include "core/kernels/unrolled.h"
#include "core/kernels/vector/common.h"

enum { MOST_TILE_VECTORS = 4 };

/* How many vectors wide a tile of `rows` is. A quarter of the registers or more are left for the operands. */
INLINE size_t vectors_for(size_t rows)
{
    return rows * MOST_TILE_VECTORS <= REGISTERS * 3 / 4 ? MOST_TILE_VECTORS : MOST_TILE_VECTORS / 2;
}

#define EACH_IN_TILE(row, v, rows)                                                                                     \
    UNROLLED (row, rows)                                                                                               \
        UNROLLED (v, vectors_for(rows))

/* How many codes of one column a line holds. */
INLINE size_t codes_per_lane(unsigned bits)
{
    return 32 / bits;
}

/* With few rows a product is only as fast as its weights arrive. This fetches ahead of vector `v` of a line. */
INLINE void prefetch_weights(const uint8_t *line, size_t v)
{
    enum { DISTANCE = 4096 };
    if (v * sizeof(bytes) % CACHE_LINE == 0)
        prefetch_line((uintptr_t)line + v * sizeof(bytes) + DISTANCE);
}

INLINE void add_to_totals(float *totals, floats sums)
{
    store(totals, load(totals) + sums);
}

#endif
