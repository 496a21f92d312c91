/* The integer matrix product, for instruction sets that multiply bytes. A file that includes this first defines:
 *
 *   MATMUL           the name of the kernel to make, from core/kernels/matmul.h
 *   dot(sums, a, w)  adds to each lane the four products of its unsigned bytes in `a` and its signed bytes in `w`
 *   WEIGHT_OFFSET    what `dot` adds to each weight first; partial sums may then wrap, but the final sums are exact
 *   sum_vector       the vector type of the sums
 *   SUM_REGISTERS    how many vectors of sums fit in the registers, beside four vectors of weights */
#ifndef QD_CORE_KERNELS_VECTOR_MATMUL_H
#define QD_CORE_KERNELS_VECTOR_MATMUL_H

#include <assert.h>

#include "core/kernels/unrolled.h"
#include "core/kernels/vector/types.h"

/* A register tile is the part of the output, up to 6 rows by 4 vectors, whose sums stay in registers for the whole
 * depth. A strip is a band of columns as wide as the widest such tile. */
enum { TILE_ROWS = 6, STRIP_VECTORS = 4, STRIP_COLUMNS = STRIP_VECTORS * LANES };

/* What is prepared of each row. */
typedef struct row_ends {
    int32_t first_sum;                /* Its sums start here, to cancel what WEIGHT_OFFSET adds. */
    uint8_t last_quad[QD_QUAD_DEPTH]; /* The activations after its last whole quad, padded with zeros. */
} row_ends;

typedef struct tile {
    const qd_matmul *product;
    const row_ends *ends;
    size_t row, column;
    int32_t *sums;
} tile;

INLINE void add_quad(size_t rows, size_t vectors, const uint8_t *activations, size_t row_stride,
                     const int8_t *const weights[STRIP_VECTORS], size_t quad, sum_vector sums[TILE_ROWS][STRIP_VECTORS])
{
    bytes columns[STRIP_VECTORS];
    UNROLLED (v, vectors)
        memcpy(&columns[v], weights[v] + quad * QD_QUAD_BYTES, sizeof(bytes));
    UNROLLED (row, rows) {
        uint32_t four = 0;
        memcpy(&four, activations + row * row_stride, sizeof four);
        UNROLLED (v, vectors)
            sums[row][v] = dot(sums[row][v], (bytes)((uints){0} + four), columns[v]);
    }
}

/* `rows` and `vectors` are constants wherever this is inlined, so the loops unroll and the sums stay in registers. A
 * vector that would lie past the last column is moved back, and computes the last columns again. */
INLINE void multiply_tile(size_t rows, size_t vectors, tile at)
{
    const qd_matmul product = *at.product;
    const size_t width = product.panels * QD_PANEL_COLUMNS, quads = product.depth / QD_QUAD_DEPTH;
    size_t columns[STRIP_VECTORS];
    const int8_t *weights[STRIP_VECTORS];
    sum_vector sums[TILE_ROWS][STRIP_VECTORS];
    UNROLLED (v, vectors) {
        columns[v] = qd_min_size(at.column + v * LANES, width - LANES);
        weights[v] = product.weights + columns[v] / QD_PANEL_COLUMNS * product.panel_stride +
                     columns[v] % QD_PANEL_COLUMNS * QD_QUAD_DEPTH;
        UNROLLED (row, rows)
            sums[row][v] = (sum_vector)((ints){0} + at.ends[at.row + row].first_sum);
    }

    if (product.depth % QD_QUAD_DEPTH != 0)
        add_quad(rows, vectors, (const uint8_t *)(at.ends + at.row) + offsetof(row_ends, last_quad), sizeof(row_ends),
                 weights, quads, sums);
    const uint8_t *activations = product.activations + at.row * product.row_stride;
    for (size_t quad = 0; quad < quads; quad++)
        add_quad(rows, vectors, activations + quad * QD_QUAD_DEPTH, product.row_stride, weights, quad, sums);

    UNROLLED (row, rows) {
        UNROLLED (v, vectors)
            memcpy(at.sums + (at.row + row) * width + columns[v], &sums[row][v], sizeof(sum_vector));
    }
}

INLINE void multiply_rows(size_t rows, tile at)
{
    const size_t vectors = rows * STRIP_VECTORS <= SUM_REGISTERS ? STRIP_VECTORS : STRIP_VECTORS / 2;
    const size_t end = qd_min_size(at.column + STRIP_COLUMNS, at.product->panels * QD_PANEL_COLUMNS);
    for (; at.column < end; at.column += vectors * LANES)
        multiply_tile(rows, vectors, at);
}

static void multiply_strip(tile at)
{
    for (; at.row + TILE_ROWS <= at.product->rows; at.row += TILE_ROWS)
        multiply_rows(TILE_ROWS, at);
    const size_t left = at.product->rows - at.row;
    if (left == 1)
        multiply_rows(1, at);
    else if (left == 2)
        multiply_rows(2, at);
    else if (left == 3)
        multiply_rows(3, at);
    else if (left == 4)
        multiply_rows(4, at);
    else if (left == 5)
        multiply_rows(5, at);
}

static size_t room_for_a_row(size_t depth)
{
    (void)depth;
    return sizeof(row_ends);
}

static void prepare(const qd_matmul *product, void *room)
{
    assert(product->rows <= QD_MATMUL_MAX_ROWS && product->depth <= QD_MATMUL_MAX_DEPTH);
    const size_t spare = product->depth % QD_QUAD_DEPTH;
    row_ends *ends = room;
    for (size_t row = 0; row < product->rows; row++) {
        const uint8_t *activations = product->activations + row * product->row_stride;
        int32_t sum = 0;
        for (size_t k = 0; WEIGHT_OFFSET != 0 && k < product->depth; k++)
            sum += activations[k];
        ends[row] = (row_ends){.first_sum = -WEIGHT_OFFSET * sum};
        memcpy(ends[row].last_quad, activations + product->depth - spare, spare);
    }
}

static void multiply(const qd_matmul *product, const void *room, int32_t *sums)
{
    for (size_t column = 0; column < product->panels * QD_PANEL_COLUMNS; column += STRIP_COLUMNS)
        multiply_strip((tile){product, room, 0, column, sums});
}

const qd_matmul_kernel MATMUL = {room_for_a_row, prepare, multiply};

#endif
