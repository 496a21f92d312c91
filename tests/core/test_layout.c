#include "tests/core/fixture.h"

#include "core/schemes/extremes.h"

TestSuite(layout, .init = set_up, .fini = tear_down);

static const char *scale_shape(qd_shape shape, size_t axis_count, const int *axes, size_t block_size)
{
    qd_layout layout;
    SUCCEEDS(qd_layout_init(&shape, axis_count, axes, block_size, &layout, &err));
    return qd_arena_format(context.arena, &err, "%s", qd_shape_text(&layout.group_shape).text);
}

Test(layout, scales_have_the_shape_of_the_groups)
{
    cr_assert_str_eq(scale_shape(SHAPE(2, 3, 5), 0, NULL, 0), "[]");
    cr_assert_str_eq(scale_shape(SHAPE(2, 3, 5), 2, (int[]){-1, 0}, 0), "[2, 5]");
    cr_assert_str_eq(scale_shape(SHAPE(2, 3, 5), 0, NULL, 2), "[2, 3, 3]");
    cr_assert_str_eq(scale_shape(SHAPE(2, 3, 5), 1, (int[]){1}, SIZE_MAX), "[2, 1, 5]");
    cr_assert_str_eq(scale_shape(SHAPE(0, 3), 1, (int[]){1}, 0), "[3]");
    cr_assert_str_eq(scale_shape(SHAPE(3, 0), 0, NULL, 4), "[3, 0]");
}

Test(layout, wrong_axes_and_huge_empty_tensors_are_refused)
{
    qd_layout layout;
    REFUSES(qd_layout_init(&SHAPE(2, 3), 1, (int[]){2}, 0, &layout, &err), QD_INVALID, "choose from -2 to 1");
    REFUSES(qd_layout_init(&SHAPE(2, 3), 1, (int[]){INT32_MIN}, 0, &layout, &err), QD_INVALID, "out of range");
    REFUSES(qd_layout_init(&SHAPE(2, 3), 2, (int[]){1, -1}, 0, &layout, &err), QD_INVALID, "1 is listed twice");
    REFUSES(qd_layout_init(&(qd_shape){0}, 0, NULL, 2, &layout, &err), QD_INVALID, "a scalar has no axis");
    REFUSES(qd_layout_init(&SHAPE(0, 4000000000), 1, (int[]){1}, 0, &layout, &err), QD_TOO_LARGE, "4000000000 scales");
}

Test(layout, patches_give_each_element_its_group)
{
    for (int trial = 0; trial < 300; trial++) {
        qd_scheme scheme = {0};
        const qd_shape shape = random_grouping(&scheme);
        qd_layout layout;
        SUCCEEDS(qd_scheme_layout(&scheme, &shape, &layout, &err));
        size_t wrong = 0;
        for (size_t at = 0; at < layout.count;) {
            const size_t limit = 1 + random_below(&generator, qd_min_size(layout.count - at, 300));
            const qd_patch patch = qd_layout_patch(&layout, at, limit);
            wrong += qd_patch_count(&patch) > limit;
            for (size_t i = 0; i < qd_patch_count(&patch); i++, at++) {
                const size_t group = group_by_coordinates(&scheme, &shape, at);
                wrong += qd_patch_group(&patch, i / patch.length, i % patch.length) != group;
                wrong += group_by_coordinates(&scheme, &shape, at % layout.period) != group;
            }
        }
        cr_assert_eq(wrong, 0, "trial %d, shape %s", trial, qd_shape_text(&shape).text);
    }
}

Test(layout, extremes_do_not_depend_on_the_pieces)
{
    for (int trial = 0; trial < 200; trial++) {
        qd_scheme scheme = {0};
        const qd_shape shape = random_grouping(&scheme);
        qd_layout layout;
        qd_extremes expected, actual;
        const bool skip = trial % 2;
        SUCCEEDS(qd_scheme_layout(&scheme, &shape, &layout, &err));
        SUCCEEDS(qd_extremes_init(context.arena, layout.groups, skip, &expected, &err));
        SUCCEEDS(qd_extremes_init(context.arena, layout.groups, skip, &actual, &err));

        float *x = room(layout.count, sizeof *x);
        double *wide = room(layout.count, sizeof *wide);
        for (size_t at = 0; at < layout.count; at++) {
            const bool masked = skip && random_below(&generator, 4) == 0;
            wide[at] = x[at] = masked ? (at % 2 ? NAN : -INFINITY) : roundf(2 * random_gaussian(&generator)) / 2;
            const size_t group = group_by_coordinates(&scheme, &shape, at);
            expected.skipped += masked;
            if (!masked) {
                expected.min[group] = fminf(expected.min[group], x[at] == 0 ? 0 : x[at]);
                expected.max[group] = fmaxf(expected.max[group], x[at] == 0 ? 0 : x[at]);
            }
        }
        const qd_piece whole =
            trial % 3 ? (qd_piece){QD_F32, x, 0, layout.count} : (qd_piece){QD_F64, wide, 0, layout.count};
        for (size_t at = 0, n = 0; at < layout.count; at += n) {
            n = 1 + random_below(&generator, layout.count - at);
            SUCCEEDS(qd_extremes_add(&context, &layout, qd_piece_slice(whole, at, n), "input", &actual, &err));
        }
        cr_assert_arr_eq(actual.min, expected.min, layout.groups * sizeof(float), "trial %d", trial);
        cr_assert_arr_eq(actual.max, expected.max, layout.groups * sizeof(float), "trial %d", trial);
        cr_assert_eq(actual.skipped, expected.skipped);
    }
}

Test(layout, a_piece_names_the_index_in_the_whole_tensor)
{
    const qd_layout layout = qd_layout_whole(&SHAPE(10, 10));
    qd_extremes extremes;
    SUCCEEDS(qd_extremes_init(context.arena, 1, false, &extremes, &err));
    REFUSES(qd_extremes_add(&context, &layout, (qd_piece){QD_F32, (float[]){1, NAN}, 72, 2}, "fc1", &extremes, &err),
            QD_NOT_FINITE, "fc1: the element at [7, 3] is NaN");
}
