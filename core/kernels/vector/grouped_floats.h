/* The float product with weights in groups. For one row the weights are widened in registers. For more, a stretch of a
 * few columns is widened into the nearest cache, and all the rows use it there. */
#ifndef QD_CORE_KERNELS_VECTOR_GROUPED_FLOATS_H
#define QD_CORE_KERNELS_VECTOR_GROUPED_FLOATS_H

#include "core/kernels/vector/grouped_tile.h"

enum { FLOAT_TILE_ROWS = 6, WIDENED_COLUMNS = MOST_TILE_VECTORS * LANES };

/* One stretch of a group, in the WIDENED_COLUMNS from `column` on. */
typedef struct float_operands {
    const qd_weight_block *block;
    size_t start, depth, column;
    const float *x; /* The first row's first input of the stretch. */
    size_t row_stride;
    float *totals; /* The first row's total of `column`. */
} float_operands;

typedef floats widened_stretch[QD_FLOAT_STRETCH][MOST_TILE_VECTORS];

/* Dequantizes the stretch into `out`, or if that is NULL, multiplies one row by it at once. */
INLINE void widen_stretch(unsigned bits, float_operands at, widened_stretch out)
{
    floats zero_points[MOST_TILE_VECTORS], scales[MOST_TILE_VECTORS], sums[MOST_TILE_VECTORS];
    UNROLLED (v, MOST_TILE_VECTORS) {
        zero_points[v] = to_floats(load_u8(at.block->zero_points + at.column + v * LANES));
        scales[v] = load(at.block->scales + at.column + v * LANES);
        sums[v] = broadcast(0);
    }
    const uint8_t *line = at.block->lines + at.start * bits / 8 * QD_WIDE_COLUMNS + at.column * QD_QUAD_DEPTH;
    for (size_t k = 0; k < at.depth; k += codes_per_lane(bits), line += QD_LINE_BYTES) {
        UNROLLED (v, MOST_TILE_VECTORS)
            prefetch_weights(line, v);
        UNROLLED (i, codes_per_lane(bits)) {
            const size_t shift = i % QD_QUAD_DEPTH * 8 + i / QD_QUAD_DEPTH * 4;
            UNROLLED (v, MOST_TILE_VECTORS) {
                const ints codes = (ints)((uints)load(line + v * sizeof(bytes)) >> shift & ((1U << bits) - 1));
                const floats weights = (to_floats(codes) - zero_points[v]) * scales[v];
                if (out)
                    out[k + i][v] = weights;
                else
                    sums[v] = multiply_add(broadcast(at.x[k + i]), weights, sums[v]);
            }
        }
    }
    if (!out) {
        UNROLLED (v, MOST_TILE_VECTORS)
            add_to_totals(at.totals + v * LANES, sums[v]);
    }
}

/* Multiplies `rows` rows from `first` on, and returns how many that is. */
INLINE size_t multiply_float_rows(size_t rows, size_t first, const float_operands *at, widened_stretch weights)
{
    const float *x = at->x + first * at->row_stride;
    for (size_t left = 0; left < MOST_TILE_VECTORS; left += vectors_for(rows)) {
        floats sums[FLOAT_TILE_ROWS][MOST_TILE_VECTORS];
        EACH_IN_TILE (row, v, rows)
            sums[row][v] = broadcast(0);
#pragma GCC unroll 4
        for (size_t k = 0; k < at->depth; k++) {
            EACH_IN_TILE (row, v, rows)
                sums[row][v] = multiply_add(broadcast(x[row * at->row_stride + k]), weights[k][left + v], sums[row][v]);
        }
        EACH_IN_TILE (row, v, rows)
            add_to_totals(at->totals + (first + row) * QD_WIDE_COLUMNS + (left + v) * LANES, sums[row][v]);
    }
    return rows;
}

static void multiply_widened(size_t rows, float_operands at, widened_stretch weights)
{
    size_t row = 0;
    while (rows - row >= FLOAT_TILE_ROWS)
        row += multiply_float_rows(FLOAT_TILE_ROWS, row, &at, weights);
    while (rows - row >= 2)
        row += multiply_float_rows(2, row, &at, weights);
    if (row < rows)
        multiply_float_rows(1, row, &at, weights);
}

INLINE void multiply_float_stretch(unsigned bits, size_t rows, float_operands at)
{
    if (rows == 1) {
        widen_stretch(bits, at, NULL);
        return;
    }
    widened_stretch weights;
    widen_stretch(bits, at, weights);
    multiply_widened(rows, at, weights);
}

static void grouped_floats(const qd_grouped *product, float *totals)
{
    for (size_t group = 0; group < product->groups; group++) {
        const float *x = (const float *)product->input + group * product->all_rows * product->group_depth;
        const size_t depth = qd_depth_of_group(product, group);
        float_operands at = {.block = qd_block_at(product, group), .row_stride = product->group_depth};
        for (at.start = 0; at.start < depth; at.start += QD_FLOAT_STRETCH) {
            at.depth = qd_min_size(QD_FLOAT_STRETCH, depth - at.start);
            at.x = x + at.start;
            for (at.column = 0; at.column < QD_WIDE_COLUMNS; at.column += WIDENED_COLUMNS) {
                at.totals = totals + at.column;
                if (product->bits == 4)
                    multiply_float_stretch(4, product->rows, at);
                else
                    multiply_float_stretch(8, product->rows, at);
            }
        }
    }
}

#endif
