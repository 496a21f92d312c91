#include "tests/core/fixture.h"

#include "core/convert.h"
#include "core/kernels/kernels.h"

TestSuite(tensor, .init = set_up, .fini = tear_down);

Test(tensor, shapes_and_indices_print)
{
    cr_assert_str_eq(qd_shape_text(&(qd_shape){0}).text, "[]");
    cr_assert_str_eq(qd_shape_text(&SHAPE(3, 0, 4)).text, "[3, 0, 4]");
    cr_assert_str_eq(qd_index_text(&SHAPE(2, 3, 4), 21).text, "[1, 2, 1]");
    qd_shape longest = {.rank = QD_MAX_RANK};
    memset(longest.dims, 0xff, sizeof longest.dims);
    cr_assert_eq(strlen(qd_shape_text(&longest).text), 16 * 20 + 15 * 2 + 2);
}

Test(tensor, a_zero_does_not_hide_a_shape_that_overflows)
{
    SUCCEEDS(qd_shape_check(&SHAPE(0, 1U << 31), "input", &err));
    REFUSES(qd_shape_check(&SHAPE(0, 1UL << 32, 1UL << 32), "input", &err), QD_TOO_LARGE, "input: the shape [0, ");
    REFUSES(qd_shape_check(&(qd_shape){.rank = 17}, "input", &err), QD_TOO_LARGE, "17 dimensions");
}

Test(tensor, a_long_context_leaves_room_for_the_cause)
{
    char *name = memset(room(5000, 1), 'n', 4999);
    qd_set_error(&err, QD_INVALID, "axis", "is %d", 7);
    qd_prefix_error(&err, "%s", name);
    REFUSES(err.status, QD_INVALID, "nnn: axis: is 7");
}

static void expect_widened(const qd_tensor *tensor, const qd_tensor *expected, int line)
{
    expect_same(&(qd_tensor){QD_F32, tensor->shape, floats_of(tensor)}, expected, line);
}

Test(tensor, elements_widen_with_one_rounding)
{
    expect_widened(VECTOR(QD_BF16, uint16_t, 0x3f80, 0xc049, 1), FLOATS(1, -3.140625F, 0x1p-133F), __LINE__);
    expect_widened(VECTOR(QD_F64, double, 1 + 0x1p-24, 1 + 0x1.1p-24, -1e39), FLOATS(1, 1 + 0x1p-23F, -INFINITY),
                   __LINE__);
    /* By way of a double, this would round to a tie, and then down. */
    expect_widened(VECTOR(QD_I64, int64_t, (1LL << 60) + (1LL << 36) + 1), FLOATS(0x1.000002p60F), __LINE__);
    expect_widened(VECTOR(QD_U64, uint64_t, UINT64_MAX), FLOATS(0x1p64F), __LINE__);
    expect_widened(VECTOR(QD_U32, uint32_t, UINT32_MAX), FLOATS(0x1p32F), __LINE__);
    expect_widened(VECTOR(QD_BOOL, uint8_t, 0, 1, 7), FLOATS(0, 1, 1), __LINE__);
    expect_widened(VECTOR(QD_F4_E2M1, uint8_t, 0, 1, 2, 3, 4, 5, 6, 7, 8, 15),
                   FLOATS(0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -6), __LINE__);
}

Test(tensor, every_float16_widens_to_its_value)
{
    uint16_t *halves = room(65536, sizeof *halves);
    float *expected = room(65536, sizeof *expected), *actual = room(65536, sizeof *actual);
    size_t n = 0;
    for (int bits = 0; bits < 65536; bits++) {
        const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
        if (exponent == 31 && mantissa != 0)
            continue;
        const double finite = exponent ? ldexp(1 + mantissa / 1024.0, exponent - 15) : ldexp(mantissa, -24);
        halves[n] = (uint16_t)bits;
        expected[n++] = (float)copysign(exponent == 31 ? INFINITY : finite, bits >> 15 ? -1 : 1);
    }
    const qd_kernels *tables[] = {&qd_kernels_scalar, context.kernels};
    for (size_t i = 0; i < QD_COUNT(tables); i++) {
        tables[i]->widen(QD_F16, n, halves, actual);
        cr_assert_arr_eq(actual, expected, n * sizeof(float));
    }
}

Test(tensor, what_is_not_finite_is_named)
{
    REFUSES(qd_tensor_check_finite(&context, FLOATS(1, -INFINITY, NAN), "amax", &err), QD_NOT_FINITE,
            "amax: the element at [1] is -Infinity");
    REFUSES(qd_tensor_check_finite(&context, VECTOR(QD_F16, uint16_t, 0, 0, 0x7c01), "x", &err), QD_NOT_FINITE,
            "[2] is NaN");
    REFUSES(qd_tensor_check_finite(&context, VECTOR(QD_F64, double, 1e300), "x", &err), QD_NOT_FINITE,
            "1e+300, which is infinite as a float32");
}

Test(tensor, tables_are_found_by_name)
{
    const qd_kernels *found = NULL;
    SUCCEEDS(qd_kernels_find(qd_kernels_name(qd_kernels_best()), &found, &err));
    cr_assert_eq(found, qd_kernels_best());
    REFUSES(qd_kernels_find("mmx", &found, &err), QD_INVALID, "'mmx'; choose from scalar");
}
