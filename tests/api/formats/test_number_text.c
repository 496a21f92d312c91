/* Tests edge cases and random text. The program in sweep/ prints and reads back the floats one by one. */
#include <criterion/criterion.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "api/formats/text/number_text.h"
#include "core/common.h"
#include "tests/support/random.h"

enum { ROOM = 128 };

static bool identical(double a, double b)
{
    return (a == b || (isnan(a) && isnan(b))) && !signbit(a) == !signbit(b);
}

static bool agrees_with_libc(const char text[ROOM])
{
    char *end = NULL;
    const float as_float = strtof(text, &end);
    const double as_double = strtod(text, NULL);
    const char *const limits[] = {text + strlen(text), text + ROOM};
    for (size_t i = 0; i < QD_COUNT(limits); i++) {
        float f = 0;
        double d = 0;
        const char *const expected_end = end == text ? NULL : end;
        if (qd_parse_float(text, limits[i], &f) != expected_end ||
            qd_parse_double(text, limits[i], &d) != expected_end || !identical(f, as_float) || !identical(d, as_double))
            return false;
    }
    return true;
}

Test(number_text, edges_are_read_as_libc_reads_them)
{
    static const char cases[][ROOM] = {
        "",
        "-",
        "+-1",
        "--1",
        ".",
        "-.e1",
        "1.",
        "+.5",
        "1e",
        "1e+",
        "1.e2",
        "-0",
        "-0e5",
        "NaN",
        "-inf",
        "Infinity",
        "infinit",
        "1e39",
        "-1e400",
        "1e-46",
        "7.1e-46",
        "-1e-400",
        "3e-324",
        "1e99999999999999999999",
        "1e-99999999999999999999",
        "0e99999999999999999999",
        "3.4028235677973366e38",
        "3.4028235677973367e38",
        "340282356779733661637539395458142568448",
        "0.000000000000000000000000000000000000000000000000001e+2",
        "1000000000000000000000000000000000000000000000e-2",
        "7.038531e-26",
        "16777217",
        "-999999999",
        "4294967297",
        "0.00000000000000000000000000000000000000000000001",
        "16777217.000000000000000000001",
        "9007199254740993",
        "1.000000059604644775390625",
        "1.0000000596046447753906251",
        "0.5\xB1",
        "1e022",
    };
    for (size_t i = 0; i < QD_COUNT(cases); i++)
        cr_expect(agrees_with_libc(cases[i]), "%s", cases[i]);
}

Test(number_text, random_text_is_read_as_libc_reads_it)
{
    static const char alphabet[] = "0000011223344556677889999..e-+,";
    test_random random = {1};
    for (size_t i = 0; i < 100000; i++) {
        char text[ROOM] = "";
        for (size_t k = 0, length = random_below(&random, 32); k < length; k++)
            text[k] = alphabet[random_below(&random, sizeof alphabet - 1)];
        if (!agrees_with_libc(text))
            cr_assert_fail("%s", text);
    }
}

Test(number_text, numbers_are_laid_out_as_python_does)
{
    const char *const floats[] = {
        "0.0",   "-0.0",      "1.0",     "100.0", "0.0001",        "9.999999e-05", "-0.00012345678",
        "1e-45", "8388607.5", "123.456", "1e+16", "3.4028235e+38", "16777216.0",   "1000000000000000.0"};
    const char *const doubles[] = {"0.0", "99.99", "1000000000000000.0", "5e-324", "-1.7976931348623157e+308", "1e+23"};
    char text[QD_NUMBER_TEXT_SIZE];
    for (size_t i = 0; i < QD_COUNT(floats); i++) {
        *qd_print_float(strtof(floats[i], NULL), text) = '\0';
        cr_expect_str_eq(text, floats[i]);
    }
    for (size_t i = 0; i < QD_COUNT(doubles); i++) {
        *qd_print_double(strtod(doubles[i], NULL), text) = '\0';
        cr_expect_str_eq(text, doubles[i]);
    }
}
