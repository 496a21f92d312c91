/* The integer product with weights in groups. A file that includes this first includes its ops.h, and defines:
 *
 *   GROUPED_INTS                    the name of the function to make, from core/kernels/grouped.h
 *   dot_weights(bits, sums, w, a)   adds to each lane the products of its four weights, unsigned codes of `bits`, with
 *                                   its four signed bytes in `a`
 *   BYTE_OFFSET                     what that takes from each weight of 8 bits first
 *   NIBBLE_SUMS_ARE_WORDS           if defined, its sums for weights of 4 bits are two 16-bit halves in each lane,
 *   add_words(sums, words)          and this adds both halves to a 32-bit sum */
#ifndef QD_CORE_KERNELS_VECTOR_GROUPED_INTS_H
#define QD_CORE_KERNELS_VECTOR_GROUPED_INTS_H

#include "core/kernels/vector/grouped_tile.h"

enum {
    INT_TILE_ROWS = 4,
    /* 16 bits hold the sum of 16 products of at most 15 * 127. Each half of a lane gets half of this depth. */
    WORD_SUM_DEPTH = 32,
};

typedef ints int_tile[INT_TILE_ROWS][MOST_TILE_VECTORS];

/* The operands of a register tile within one group. */
typedef struct int_operands {
    const qd_weight_block *block;
    size_t depth, column;
    const int8_t *codes;
    size_t row_stride;
    const qd_input_group *inputs;
    float *totals;
} int_operands;

/* Adds the products of the four inputs from `k` on. `half` says which half of each byte holds their weights. */
INLINE void add_group_quad(size_t rows, unsigned bits, const int_operands *at, size_t k, size_t half, int_tile sums)
{
    const size_t vectors = vectors_for(rows);
    const uint8_t *line = at->block->lines + k * bits / 8 * QD_WIDE_COLUMNS + at->column * QD_QUAD_DEPTH;
    bytes weights[MOST_TILE_VECTORS];
    UNROLLED (v, vectors) {
        const uints packed = (uints)load(line + v * sizeof(bytes));
        weights[v] = (bytes)(bits == 8 ? packed : packed >> 4 * half & 0x0f0f0f0f);
        if (half == 0)
            prefetch_weights(line, v);
    }
    UNROLLED (row, rows) {
        uint32_t four = 0;
        memcpy(&four, at->codes + row * at->row_stride + k + half * QD_QUAD_DEPTH, sizeof four);
        const bytes inputs = (bytes)((uints){0} + four);
        UNROLLED (v, vectors)
            sums[row][v] = dot_weights(bits, sums[row][v], weights[v], inputs);
    }
}

INLINE void add_group_lines(size_t rows, unsigned bits, const int_operands *at, size_t start, size_t end, int_tile sums)
{
    for (size_t k = start; k < end; k += codes_per_lane(bits)) {
        add_group_quad(rows, bits, at, k, 0, sums);
        if (bits == 4)
            add_group_quad(rows, bits, at, k, 1, sums);
    }
}

#ifdef NIBBLE_SUMS_ARE_WORDS
INLINE void add_group(size_t rows, unsigned bits, const int_operands *at, int_tile sums)
{
    if (bits == 8) {
        add_group_lines(rows, bits, at, 0, at->depth, sums);
        return;
    }
    for (size_t start = 0; start < at->depth; start += WORD_SUM_DEPTH) {
        int_tile words;
        EACH_IN_TILE (row, v, rows)
            words[row][v] = (ints){0};
        add_group_lines(rows, bits, at, start, qd_min_size(start + WORD_SUM_DEPTH, at->depth), words);
        EACH_IN_TILE (row, v, rows)
            sums[row][v] = add_words(sums[row][v], words[row][v]);
    }
}
#else
INLINE void add_group(size_t rows, unsigned bits, const int_operands *at, int_tile sums)
{
    add_group_lines(rows, bits, at, 0, at->depth, sums);
}
#endif

/* Since sum(a * (w - z)) = sum(a * w) - z * sum(a), each sum starts at the second term. */
INLINE void multiply_int_rows(size_t rows, unsigned bits, int_operands at)
{
    for (at.column = 0; at.column < QD_WIDE_COLUMNS; at.column += vectors_for(rows) * LANES) {
        int_tile sums;
        EACH_IN_TILE (row, v, rows) {
            const ints zero_points = load_u8(at.block->zero_points + at.column + v * LANES);
            sums[row][v] = ((bits == 8 ? BYTE_OFFSET : 0) - zero_points) * at.inputs[row].code_sum;
        }
        add_group(rows, bits, &at, sums);
        EACH_IN_TILE (row, v, rows) {
            const floats scales = at.inputs[row].scale * load(at.block->scales + at.column + v * LANES);
            add_to_totals(at.totals + row * QD_WIDE_COLUMNS + at.column + v * LANES, to_floats(sums[row][v]) * scales);
        }
    }
}

/* All the rows take a block while it is in the nearest cache. */
INLINE void multiply_int_groups(unsigned bits, qd_grouped product, float *totals)
{
    for (size_t group = 0; group < product.groups; group++) {
        for (size_t row = 0; row < product.rows;) {
            const size_t index = group * product.all_rows + row, left = product.rows - row;
            const int_operands at = {.block = qd_block_at(&product, group),
                                     .depth = qd_depth_of_group(&product, group),
                                     .codes = (const int8_t *)product.input + index * product.group_depth,
                                     .row_stride = product.group_depth,
                                     .inputs = product.input_groups + index,
                                     .totals = totals + row * QD_WIDE_COLUMNS};
            if (left >= INT_TILE_ROWS) {
                multiply_int_rows(INT_TILE_ROWS, bits, at);
                row += INT_TILE_ROWS;
            } else if (left >= 2) {
                multiply_int_rows(2, bits, at);
                row += 2;
            } else {
                multiply_int_rows(1, bits, at);
                row++;
            }
        }
    }
}

void GROUPED_INTS(const qd_grouped *product, float *totals)
{
    if (product->bits == 4)
        multiply_int_groups(4, *product, totals);
    else
        multiply_int_groups(8, *product, totals);
}

#endif
