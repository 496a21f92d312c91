#include "tests/kernels/products.h"

#include <stdio.h>
#include <string.h>

#include "tests/kernels/cases.h"

enum { POISON = 0xa5, GUARD = 64, MOST_PANELS = 9, DEEP = 2200 };

/* The last two give the sums of greatest magnitude, and pairs of products that overflow 16 bits. */
typedef enum filling { ANY_BYTES, LEAST_WEIGHTS, GREATEST_WEIGHTS } filling;

/* Ends with the last row, and has other bytes between rows, so that a kernel which reads past the depth is caught. */
static const uint8_t *some_activations(qd_arena *arena, test_random *random, const qd_matmul *product, filling fill)
{
    const size_t size = (product->rows - 1) * product->row_stride + product->depth;
    uint8_t *activations = unaligned_room(arena, random, size, 1);
    for (size_t at = 0; at < size; at++)
        activations[at] = fill == ANY_BYTES ? (uint8_t)random_bits(random) : UINT8_MAX;
    return activations;
}

static const int8_t *some_weights(qd_arena *arena, test_random *random, const qd_matmul *product, filling fill)
{
    const size_t size = product->panels * product->panel_stride;
    uint8_t *weights = unaligned_room(arena, random, size, 1);
    for (size_t at = 0; at < size; at++) {
        const size_t k = at % product->panel_stride / QD_QUAD_BYTES * QD_QUAD_DEPTH + at % QD_QUAD_DEPTH;
        const uint8_t weight = fill == ANY_BYTES ? (uint8_t)random_bits(random) : fill == LEAST_WEIGHTS ? 0x80 : 0x7f;
        weights[at] = k < product->depth ? weight : 0;
    }
    return (const int8_t *)weights;
}

static bool agrees(const qd_kernels *kernels, test_random *random, qd_matmul product, filling fill)
{
    qd_error err;
    qd_arena *arena = qd_arena_new(NULL, &err);
    if (!arena)
        return false;
    product.row_stride = product.depth + random_below(random, 6);
    product.panel_stride = (qd_divide_up(product.depth, QD_QUAD_DEPTH) + random_below(random, 2)) * QD_QUAD_BYTES;
    product.activations = some_activations(arena, random, &product, fill);
    product.weights = some_weights(arena, random, &product, fill);

    const size_t size = (GUARD + product.rows * product.panels * QD_PANEL_COLUMNS + GUARD) * sizeof(int32_t);
    int32_t *expected = memset(unaligned_room(arena, random, size, sizeof(int32_t)), POISON, size);
    int32_t *actual = memset(unaligned_room(arena, random, size, sizeof(int32_t)), POISON, size);
    qd_kernels_scalar.matmul(&product, expected + GUARD);
    kernels->matmul(&product, actual + GUARD);
    const bool same = memcmp(expected, actual, size) == 0;
    if (!same)
        printf("%s: matmul differs from scalar on %zu rows and %zu panels, %zu deep\n", kernels->name, product.rows,
               product.panels, product.depth);
    qd_arena_free(arena);
    return same;
}

size_t compare_products(const qd_kernels *kernels, uint64_t seed)
{
    test_random random = {seed};
    size_t count = 0;
    for (size_t rows = 1; rows <= QD_MATMUL_MAX_ROWS; rows++) {
        for (size_t panels = 1; panels <= MOST_PANELS; panels++) {
            const size_t depths[] = {1 + random_below(&random, 9), 1 + random_below(&random, panels <= 2 ? DEEP : 80)};
            for (size_t i = 0; i < QD_COUNT(depths); i++, count++) {
                if (!agrees(kernels, &random, (qd_matmul){.rows = rows, .depth = depths[i], .panels = panels},
                            ANY_BYTES))
                    return 0;
            }
        }
    }
    for (filling fill = ANY_BYTES; fill <= GREATEST_WEIGHTS; fill++, count++) {
        if (!agrees(kernels, &random, (qd_matmul){.rows = 7, .depth = QD_MATMUL_MAX_DEPTH, .panels = 1}, fill))
            return 0;
    }
    return count;
}
