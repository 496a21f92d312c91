#include <criterion/criterion.h>

#include "core/kernels/kernels.h"
#include "core/weights/blas.h"
#include "core/weights/int8_matmul.h"
#include "tests/support/random.h"

typedef enum fill { RANDOM, EXTREMES, MOST_NEGATIVE, MOST_POSITIVE } fill;

typedef struct product_case {
    size_t rows, columns, depth;
    fill fill;
} product_case;

static void *room(qd_arena *arena, size_t count, size_t size)
{
    qd_error err;
    void *memory = qd_arena_alloc(arena, count, size, &err);
    cr_assert_not_null(memory);
    return memory;
}

/* Runs the tasks last first, as real workers might. */
static void run_backwards(void *state, size_t count, void (*task)(void *argument, size_t index), void *argument)
{
    ++*(size_t *)state;
    while (count > 0)
        task(argument, --count);
}

static uint8_t next_activation(test_random *random, fill kind)
{
    return (uint8_t)(kind == RANDOM ? random_bits(random) : kind == EXTREMES ? 255 * random_below(random, 2) : 255);
}

static int8_t next_weight(test_random *random, fill kind)
{
    if (kind == MOST_NEGATIVE || kind == MOST_POSITIVE)
        return kind == MOST_NEGATIVE ? -128 : 127;
    return (int8_t)(next_activation(random, kind) - 128);
}

static qd_activations make_activations(qd_arena *arena, product_case shape, test_random *random)
{
    uint8_t *codes = room(arena, shape.rows, shape.depth), *zero_points = room(arena, shape.rows, 1);
    int64_t *sums = room(arena, shape.rows, sizeof(*sums));
    for (size_t row = 0; row < shape.rows; row++) {
        zero_points[row] = row == 0 ? 0 : (uint8_t)random_bits(random);
        sums[row] = 0;
        for (size_t k = 0; k < shape.depth; k++)
            sums[row] += codes[row * shape.depth + k] = next_activation(random, shape.fill);
    }
    return (qd_activations){shape.rows, shape.depth, codes, NULL, zero_points, sums};
}

static void expect_sums(const qd_activations *a, const int8_t *weights, const qd_panels *panels, int64_t *expected)
{
    for (size_t row = 0; row < a->rows; row++) {
        for (size_t column = 0; column < panels->columns; column++) {
            int64_t sum = 0;
            for (size_t k = 0; k < a->depth; k++)
                sum += ((int64_t)a->codes[row * a->depth + k] - a->zero_points[row]) *
                       ((int64_t)weights[column * a->depth + k] - panels->zero_points[column]);
            *expected++ = sum;
        }
    }
}

/* Returns how many times the workers were used. */
static size_t check_on_every_table(product_case shape)
{
    qd_error err;
    qd_arena *arena = qd_arena_new(NULL, &err);
    test_random random = {shape.rows * 1000003 + shape.columns * 1009 + shape.depth};
    const qd_activations activations = make_activations(arena, shape, &random);
    int8_t *weights = room(arena, shape.columns, shape.depth);
    for (size_t i = 0; i < shape.columns * shape.depth; i++)
        weights[i] = next_weight(&random, shape.fill);
    qd_panels panels;
    cr_assert_eq(qd_panels_new(arena, shape.columns, shape.depth, &panels, &err), QD_OK);
    for (size_t column = 0; column < shape.columns; column++)
        qd_panels_set_column(&panels, column, weights + column * shape.depth, 1,
                             (int8_t)(column == 0 ? 0 : next_weight(&random, column % 2 ? EXTREMES : RANDOM)));

    const size_t size = shape.rows * shape.columns * sizeof(int64_t);
    int64_t *expected = room(arena, size, 1), *sums = room(arena, size, 1);
    expect_sums(&activations, weights, &panels, expected);
    size_t tables = 0, splits = 0;
    for (size_t i = 0; qd_kernels_known(i); i++) {
        qd_context context = {.arena = arena, .workers = &(qd_workers){3, run_backwards, &splits}};
        if (qd_kernels_find(qd_kernels_known(i), &context.kernels, &err) != QD_OK)
            continue;
        memset(sums, 0x55, size);
        cr_assert_eq(qd_integer_sums(&context, &activations, &panels, sums, &err), QD_OK);
        cr_assert_arr_eq(sums, expected, size, "%s: %zu rows, %zu columns, depth %zu, fill %d", qd_kernels_known(i),
                         shape.rows, shape.columns, shape.depth, shape.fill);
        tables++;
    }
    cr_assert_geq(tables, qd_kernels_best() == &qd_kernels_scalar ? 1 : 2);
    qd_arena_free(arena);
    return splits;
}

Test(integer_product, is_exact_around_every_tile_size)
{
    static const size_t columns[] = {1, 15, 16, 17, 129}, depths[] = {1, 3, 4, 5, 8, 15, 33, 515};
    for (size_t rows = 1; rows <= 26; rows++)
        for (size_t c = 0; c < QD_COUNT(columns); c++)
            for (size_t d = 0; d < QD_COUNT(depths); d++)
                check_on_every_table((product_case){rows, columns[c], depths[d], rows % 2 ? RANDOM : EXTREMES});
}

Test(integer_product, is_exact_past_32_bits_with_extreme_codes)
{
    for (fill kind = RANDOM; kind <= MOST_POSITIVE; kind++) {
        check_on_every_table((product_case){1, 17, 70000, kind});
        check_on_every_table((product_case){7, 3, 70000, kind});
        check_on_every_table((product_case){2, 2, QD_MATMUL_MAX_DEPTH, kind});
        check_on_every_table((product_case){3, 2, 3 * QD_MATMUL_MAX_DEPTH + 1, kind});
    }
}

Test(integer_product, is_exact_when_split_over_workers)
{
    cr_assert_gt(check_on_every_table((product_case){50, 300, 301, RANDOM}), 0);
}

Test(integer_product, is_exact_with_more_rows_than_are_prepared_at_once)
{
    check_on_every_table((product_case){4100, 3, 9, RANDOM});
}

Test(float_product, fills_its_part_of_the_output_and_no_more)
{
    enum { ROWS = 257, COLUMNS = 131, DEPTH = 130, STRIDE = COLUMNS + 2 };
    static float input[ROWS * DEPTH], weights[COLUMNS * DEPTH], output[ROWS * STRIDE];
    test_random random = {7};
    /* Small integers make every order of summing exact. */
    for (size_t i = 0; i < QD_COUNT(input); i++)
        weights[i % QD_COUNT(weights)] = (input[i] = (float)random_below(&random, 17)) - 8;
    for (size_t i = 0; i < QD_COUNT(output); i++)
        output[i] = NAN;

    qd_error err;
    size_t splits = 0;
    const qd_context context = {.workers = &(qd_workers){3, run_backwards, &splits}};
    qd_blas_start();
    cr_assert_eq(
        qd_blas_multiply(&context, &(qd_float_product){ROWS, COLUMNS, DEPTH, input, weights, output, STRIDE}, &err),
        QD_OK);
    size_t wrong = 0;
    for (size_t i = 0; i < QD_COUNT(output); i++) {
        float sum = 0;
        for (size_t k = 0; k < DEPTH && i % STRIDE < COLUMNS; k++)
            sum += input[i / STRIDE * DEPTH + k] * weights[i % STRIDE * DEPTH + k];
        wrong += i % STRIDE < COLUMNS ? output[i] != sum : !isnan(output[i]);
    }
    cr_assert_eq(wrong, 0);
    cr_assert_eq(splits, 1);
}
