#include "tests/kernels/products.h"

#include <stdio.h>
#include <string.h>

#include "tests/kernels/cases.h"

enum { POISON = 0xa5, GUARD = 64, MOST_PANELS = 9, DEEP = 2200 };

/* How activations lie. The AVX2 kernel goes by how far they are from their mean. */
typedef enum spread {
    ANY_BYTES,
    GREATEST_BYTES,
    BELL,          /* About any middle, with a few far out. */
    NEAR_OVERFLOW, /* Level, but for a few whose products with the greatest weights just fit 16 bits, or do not.
                    */
    BELL_THEN_ANY,
    SPREADS,
} spread;

/* The last two give the sums of greatest magnitude, and pairs of products that overflow 16 bits. */
typedef enum filling { ANY_WEIGHTS, LEAST_WEIGHTS, GREATEST_WEIGHTS, FILLINGS } filling;

static uint8_t to_byte(int value)
{
    return (uint8_t)(value < 0 ? 0 : value > UINT8_MAX ? UINT8_MAX : value);
}

static int between(test_random *random, int least, int most)
{
    return least + (int)random_below(random, (size_t)(most - least) + 1);
}

/* Splits a sum near the limit over the four activations that the AVX2 kernel adds up in 16 bits: the first two of two
 * neighbouring quads. Each has its mirror among the last two, so the mean stays at `middle`. */
static void add_sums_near_overflow(test_random *random, size_t depth, int middle, uint8_t *row)
{
    static const size_t places[] = {0, 1, 4, 5};
    for (size_t k = 0; k + 8 <= depth; k += 8 * (size_t)between(random, 5, 20)) {
        int left = between(random, 125, 131);
        const size_t count = 1 + random_below(random, QD_COUNT(places)), first = random_below(random, QD_COUNT(places));
        for (size_t i = 0; i < count; i++) {
            const int distance = i + 1 == count ? left : between(random, -1, left + 1);
            const size_t at = k + places[(first + i) % QD_COUNT(places)];
            row[at] = to_byte(middle + distance);
            row[at + 2] = to_byte(middle - distance);
            left -= distance;
        }
    }
}

static void fill_row(test_random *random, spread kind, size_t depth, uint8_t *row)
{
    const int middle = kind == NEAR_OVERFLOW ? between(random, 126, 129) : between(random, 0, UINT8_MAX);
    for (size_t k = 0; k < depth && kind != ANY_BYTES; k++) {
        if (kind == GREATEST_BYTES || kind == NEAR_OVERFLOW)
            row[k] = kind == GREATEST_BYTES ? UINT8_MAX : (uint8_t)middle;
        else if (random_below(random, 50) != 0 && (kind == BELL || k < depth / 2))
            row[k] = to_byte(middle + between(random, -30, 30) + between(random, -30, 30));
    }
    if (kind == NEAR_OVERFLOW)
        add_sums_near_overflow(random, depth, middle, row);
}

/* Ends with the last row, and has other bytes between rows, so that a kernel which reads past the depth is caught. */
static const uint8_t *some_activations(qd_arena *arena, test_random *random, const qd_matmul *product, spread kind)
{
    const size_t size = (product->rows - 1) * product->row_stride + product->depth;
    uint8_t *activations = unaligned_room(arena, random, size, 1);
    for (size_t at = 0; at < size; at++)
        activations[at] = (uint8_t)random_bits(random);
    for (size_t row = 0; row < product->rows; row++)
        fill_row(random, kind, product->depth, activations + row * product->row_stride);
    return activations;
}

static void set_weights(qd_arena *arena, test_random *random, qd_matmul *product, filling fill)
{
    const size_t size = product->panels * product->panel_stride;
    const size_t sums_size = product->panels * QD_PANEL_COLUMNS * sizeof(int32_t);
    int8_t *weights = unaligned_room(arena, random, size, 1);
    int32_t *sums = memset(unaligned_room(arena, random, sums_size, sizeof(int32_t)), 0, sums_size);
    for (size_t at = 0; at < size; at++) {
        const size_t k = at % product->panel_stride / QD_QUAD_BYTES * QD_QUAD_DEPTH + at % QD_QUAD_DEPTH;
        const int weight = fill == ANY_WEIGHTS     ? between(random, INT8_MIN, INT8_MAX)
                           : fill == LEAST_WEIGHTS ? INT8_MIN
                                                   : INT8_MAX;
        weights[at] = (int8_t)(k < product->depth ? weight : 0);
        sums[at / product->panel_stride * QD_PANEL_COLUMNS + at % QD_QUAD_BYTES / QD_QUAD_DEPTH] += weights[at];
    }
    product->weights = weights;
    product->weight_sums = sums;
}

/* The room starts out full of other bytes, so that a kernel which relies on what it has not prepared is caught. */
static bool multiply(qd_arena *arena, const qd_matmul_kernel *kernel, const qd_matmul *product, int32_t *sums)
{
    qd_error err;
    const size_t size = product->rows * kernel->room_for_a_row(product->depth);
    void *room = qd_arena_alloc(arena, size, 1, &err);
    if (!room)
        return false;
    kernel->prepare(product, memset(room, POISON, size));
    kernel->multiply(product, room, sums);
    return true;
}

static bool agrees(const qd_kernels *kernels, test_random *random, qd_matmul product, spread kind, filling fill)
{
    qd_error err;
    qd_arena *arena = qd_arena_new(NULL, &err);
    if (!arena)
        return false;
    product.row_stride = product.depth + random_below(random, 6);
    product.panel_stride = (qd_divide_up(product.depth, QD_QUAD_DEPTH) + random_below(random, 2)) * QD_QUAD_BYTES;
    product.activations = some_activations(arena, random, &product, kind);
    set_weights(arena, random, &product, fill);

    const size_t size = (GUARD + product.rows * product.panels * QD_PANEL_COLUMNS + GUARD) * sizeof(int32_t);
    int32_t *expected = memset(unaligned_room(arena, random, size, sizeof(int32_t)), POISON, size);
    int32_t *actual = memset(unaligned_room(arena, random, size, sizeof(int32_t)), POISON, size);
    const bool same = multiply(arena, qd_kernels_scalar.matmul, &product, expected + GUARD) &&
                      multiply(arena, kernels->matmul, &product, actual + GUARD) && memcmp(expected, actual, size) == 0;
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
            const size_t depths[] = {1 + random_below(&random, 9), 1 + random_below(&random, 200),
                                     1 + random_below(&random, panels <= 3 ? DEEP : 80)};
            for (size_t i = 0; i < QD_COUNT(depths); i++, count++) {
                if (!agrees(kernels, &random, (qd_matmul){.rows = rows, .depth = depths[i], .panels = panels},
                            (spread)random_below(&random, SPREADS), ANY_WEIGHTS))
                    return 0;
            }
        }
    }
    const qd_matmul deepest = {.rows = 5, .depth = QD_MATMUL_MAX_DEPTH, .panels = 1};
    for (spread kind = ANY_BYTES; kind < SPREADS; kind++) {
        for (filling fill = ANY_WEIGHTS; fill < FILLINGS; fill++, count++) {
            if (!agrees(kernels, &random, deepest, kind, fill))
                return 0;
        }
    }
    return count;
}
