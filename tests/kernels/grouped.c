#include <stdio.h>
#include <string.h>

#include "tests/kernels/cases.h"
#include "tests/kernels/products.h"

enum { GUARD = 64, MOST_ROWS = 14 };

/* The last two give the sums of greatest magnitude, in 16 bits and in 32. */
typedef enum extremes { NO_EXTREMES, GREATEST_CODES, LEAST_CODES, KINDS_OF_EXTREMES } extremes;

static float some_float(test_random *random)
{
    return ((float)random_below(random, 1 << 24) - 0x1p23F) * 0x1p-20F / (float)(1 + random_below(random, 1000));
}

static const void *some_blocks(qd_arena *arena, test_random *random, const qd_grouped *product, extremes kind)
{
    const size_t size = qd_block_bytes(product->group_depth, product->bits), codes = (size_t)1 << product->bits;
    uint8_t *blocks = unaligned_room(arena, random, product->groups * size, sizeof(float));
    for (size_t group = 0; group < product->groups; group++) {
        qd_weight_block *block = (void *)(blocks + group * size);
        for (size_t column = 0; column < QD_WIDE_COLUMNS; column++) {
            block->scales[column] = some_float(random);
            block->zero_points[column] = (uint8_t)(column < 2 ? column * (codes - 1) : random_below(random, codes));
        }
        for (size_t at = 0; at < size - sizeof *block; at++)
            block->lines[at] = (uint8_t)(kind == NO_EXTREMES ? random_bits(random) : kind == LEAST_CODES ? 0 : 0xff);
    }
    return blocks;
}

/* What lies past the last group's depth is not zero, so that a kernel which reads it is caught. */
static void set_codes(qd_arena *arena, test_random *random, qd_grouped *product, extremes kind)
{
    const size_t count = product->groups * product->all_rows;
    int8_t *codes = unaligned_room(arena, random, count * product->group_depth, 1);
    qd_input_group *groups = unaligned_room(arena, random, count * sizeof *groups, sizeof(float));
    product->input = codes;
    product->input_groups = groups;
    for (size_t i = 0; i < count; i++, codes += product->group_depth) {
        groups[i] = (qd_input_group){some_float(random), 0};
        for (size_t k = 0; k < product->group_depth; k++) {
            codes[k] = (int8_t)(kind == NO_EXTREMES ? (int)random_below(random, 255) - 127 : i % 2 ? 127 : -127);
            groups[i].code_sum += k < qd_depth_of_group(product, i / product->all_rows) ? codes[k] : 0;
        }
    }
}

static void set_floats(qd_arena *arena, test_random *random, qd_grouped *product)
{
    const size_t count = product->groups * product->all_rows * product->group_depth;
    float *x = unaligned_room(arena, random, count * sizeof *x, sizeof *x);
    for (size_t i = 0; i < count; i++)
        x[i] = some_float(random);
    product->input = x;
}

static bool grouped_agrees(const qd_kernels *kernels, test_random *random, qd_grouped product, bool floats,
                           extremes kind)
{
    qd_error err;
    qd_arena *arena = qd_arena_new(NULL, &err);
    if (!arena)
        return false;
    product.all_rows = product.rows + random_below(random, 3);
    product.blocks = some_blocks(arena, random, &product, kind);
    if (floats)
        set_floats(arena, random, &product);
    else
        set_codes(arena, random, &product, kind);

    const size_t count = GUARD + product.rows * QD_WIDE_COLUMNS + GUARD;
    float *expected = unaligned_room(arena, random, count * sizeof(float), sizeof(float));
    float *actual = unaligned_room(arena, random, count * sizeof(float), sizeof(float));
    for (size_t i = 0; i < count; i++)
        expected[i] = actual[i] = some_float(random);
    (floats ? qd_kernels_scalar.grouped_floats : qd_kernels_scalar.grouped_ints)(&product, expected + GUARD);
    (floats ? kernels->grouped_floats : kernels->grouped_ints)(&product, actual + GUARD);
    const bool same = memcmp((const void *)expected, (const void *)actual, count * sizeof(float)) == 0;
    if (!same)
        printf("%s: grouped_%s differs from scalar on %zu rows and %zu groups of %zu, the last of %zu, at %u bits\n",
               kernels->name, floats ? "floats" : "ints", product.rows, product.groups, product.group_depth,
               product.last_depth, product.bits);
    qd_arena_free(arena);
    return same;
}

size_t compare_grouped_products(const qd_kernels *kernels, uint64_t seed)
{
    static const size_t most_steps[] = {1, 6, 40};
    test_random random = {seed};
    size_t count = 0;
    for (unsigned bits = 4; bits <= 8; bits += 4) {
        for (size_t i = 0; i < MOST_ROWS * QD_COUNT(most_steps); i++, count += 2) {
            const size_t steps = 1 + random_below(&random, most_steps[i / MOST_ROWS]);
            const qd_grouped product = {.rows = 1 + i % MOST_ROWS,
                                        .groups = 1 + random_below(&random, 3),
                                        .group_depth = steps * QD_GROUP_STEP,
                                        .last_depth = (1 + random_below(&random, steps)) * QD_GROUP_STEP,
                                        .bits = bits};
            if (!grouped_agrees(kernels, &random, product, false, NO_EXTREMES) ||
                !grouped_agrees(kernels, &random, product, true, NO_EXTREMES))
                return 0;
        }
        const qd_grouped deepest = {.rows = 2,
                                    .groups = 1,
                                    .group_depth = QD_MOST_GROUP_DEPTH,
                                    .last_depth = QD_MOST_GROUP_DEPTH,
                                    .bits = bits};
        for (extremes kind = GREATEST_CODES; kind < KINDS_OF_EXTREMES; kind++, count++) {
            if (!grouped_agrees(kernels, &random, deepest, false, kind))
                return 0;
        }
    }
    return count;
}
