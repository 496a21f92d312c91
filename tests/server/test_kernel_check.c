/* The comparison of kernel tables at start, on tables in which one kernel is slightly wrong. */
#include <criterion/criterion.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "core/kernels/kernels.h"
#include "server/server.h"

static char logged[4096];

/* Returns the table that the daemon would run in place of `table`, and leaves its warnings in `logged`. */
static const qd_kernels *after_the_check(const qd_kernels *table)
{
    int ends[2];
    qd_error err;
    cr_assert_eq(pipe(ends), 0);
    cr_assert_eq(qd_server_check_kernels(&(qd_log){ends[1], QD_LOG_TEXT, QD_LOG_WARNING, NULL}, &table, &err), QD_OK);
    close(ends[1]);
    const ssize_t size = read(ends[0], logged, sizeof logged - 1);
    close(ends[0]);
    cr_assert_geq(size, 0);
    logged[size] = '\0';
    return table;
}

Test(kernel_check, keeps_every_table_that_this_cpu_runs)
{
    for (size_t i = 0; qd_kernels_known(i); i++) {
        const qd_kernels *table = NULL;
        if (qd_kernels_find(qd_kernels_known(i), &table, &(qd_error){0}) != QD_OK)
            continue;
        cr_assert_eq(after_the_check(table), table, "%s", logged);
        cr_assert_str_empty(logged);
    }
}

static bool quantize_ties_away(const qd_plan *plan, const qd_patch *patch, const float *x, void *codes)
{
    qd_plan wrong = *plan;
    wrong.rounding = plan->rounding == QD_ROUND_EVEN ? QD_ROUND_AWAY : plan->rounding;
    return qd_kernels_best()->quantize(&wrong, patch, x, codes);
}

static bool range_without_a_row(const qd_patch *patch, const float *x, float *min, float *max)
{
    qd_patch wrong = *patch;
    wrong.rows--;
    return qd_kernels_best()->range(&wrong, x, min, max);
}

static void multiply_off_by_one(const qd_matmul *product, const void *room, int32_t *sums)
{
    qd_kernels_best()->matmul->multiply(product, room, sums);
    sums[product->rows * product->panels * QD_PANEL_COLUMNS - 1]++;
}

static void floats_off_in_the_last_bit(const qd_grouped *product, float *totals)
{
    qd_kernels_best()->grouped_floats(product, totals);
    totals[0] = nextafterf(totals[0], INFINITY);
}

static void expect_fallback(const qd_kernels *wrong, const char *kernel)
{
    /* The last table that this CPU runs before the best one. */
    const qd_kernels *expected = &qd_kernels_scalar;
    for (size_t i = 0; strcmp(qd_kernels_known(i), wrong->name) != 0; i++)
        (void)qd_kernels_find(qd_kernels_known(i), &expected, &(qd_error){0});

    cr_assert_eq(after_the_check(wrong), expected, "%s", kernel);
    char warning[200];
    snprintf(warning, sizeof warning, "%s differs from scalar in %s, so %s takes", wrong->name, kernel, expected->name);
    cr_assert_not_null(strstr(logged, warning), "%s", logged);
}

Test(kernel_check, replaces_a_table_that_differs_and_warns)
{
    const qd_kernels *best = qd_kernels_best();
    qd_kernels wrong[] = {*best, *best, *best, *best};
    qd_matmul_kernel matmul = *best->matmul;
    matmul.multiply = multiply_off_by_one;
    wrong[0].quantize = quantize_ties_away;
    wrong[1].range = range_without_a_row;
    wrong[2].matmul = &matmul;
    wrong[3].grouped_floats = floats_off_in_the_last_bit;
    static const char *const kernels[] = {"quantize", "range", "matmul", "grouped_floats"};
    for (size_t i = 0; i < QD_COUNT(wrong); i++)
        expect_fallback(&wrong[i], kernels[i]);
}
