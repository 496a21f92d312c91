#include <criterion/criterion.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "server/log.h"

static char written[2 * QD_LOG_LINE_SIZE];

/* Logs `value` under the first `count` of six names, and checks that one line came out. */
static const char *log_value(qd_log_format format, const char *value, size_t count)
{
    static const char *const names[] = {"a", "b", "c", "d", "e", "f"};
    int ends[2];
    cr_assert_eq(pipe(ends), 0);
    const qd_log log = {ends[1], format, QD_LOG_INFO, NULL};
    qd_log_line line;
    qd_log_begin(&line, &log, QD_LOG_INFO, "event");
    for (size_t i = 0; i < count; i++)
        qd_log_text(&line, names[i], value);
    qd_log_end(&line);
    const ssize_t size = read(ends[0], written, sizeof written - 1);
    close(ends[0]);
    close(ends[1]);
    cr_assert(size > 0 && size <= QD_LOG_LINE_SIZE);
    written[size] = '\0';
    cr_assert_eq(strchr(written, '\n'), written + size - 1);
    return written;
}

Test(log, text_quotes_only_what_needs_it)
{
    static const char *const cases[][2] = {
        {"/a/b%2Fc", " a=/a/b%2Fc\n"},
        {"", " a=\"\"\n"},
        {"x status=200", " a=\"x status=200\"\n"},
        {"\"\\\n\x1b", " a=\"\\\"\\\\\\u000a\\u001b\"\n"},
        {"caf\xc3\xa9", " a=\"caf\xc3\xa9\"\n"},
        {"\xc2\x9b\xff\xe2\x80\xa8", " a=\"\\u00c2\\u009b\\u00ff\\u00e2\\u0080\\u00a8\"\n"},
    };
    for (size_t i = 0; i < QD_COUNT(cases); i++)
        cr_assert_str_eq(strstr(log_value(QD_LOG_TEXT, cases[i][0], 1), " a="), cases[i][1]);
}

static void expect_json(const char *value, size_t count, bool is_kept)
{
    json_error_t error;
    json_t *parsed = json_loads(log_value(QD_LOG_JSON, value, count), 0, &error);
    cr_assert_not_null(parsed, "%s in %s", error.text, written);
    if (is_kept)
        cr_assert_str_eq(json_string_value(json_object_get(parsed, "a")), value);
    json_decref(parsed);
}

Test(log, json_stays_json_whatever_the_bytes)
{
    for (int first = 1; first < 256; first++)
        for (int second = 1; second < 256; second += 15)
            expect_json((const char[]){(char)first, (char)second, (char)0x80, (char)0x80, 0}, 1, false);
    expect_json("\"a\"\\\n<b>\xf0\x9f\x98\x80", 1, true);
}

Test(log, long_values_are_cut_between_characters)
{
    static const char *const fillers[] = {"\x01", "\"", "\xe2\x82\xac", "x"};
    for (size_t i = 0; i < QD_COUNT(fillers); i++) {
        char value[6001] = {0};
        for (size_t j = 0; j + 1 < sizeof value; j++)
            value[j] = fillers[i][j % strlen(fillers[i])];
        expect_json(value, 6, false);
        cr_assert(strstr(written, "...\""));
    }
}

Test(log, numbers_are_printed_as_printf_prints_them)
{
    static const double numbers[] = {0, 0.0004, 0.007, 0.9996, 12.3, 200, 1e15};
    const qd_log log = {-1, QD_LOG_TEXT, QD_LOG_INFO, NULL};
    for (size_t i = 0; i < 2 * QD_COUNT(numbers); i++) {
        const int decimals = i % 2 ? 3 : 0;
        qd_log_line line = {.log = &log};
        qd_log_number(&line, "n", numbers[i / 2], decimals);
        snprintf(written, sizeof written, " n=%.*f", decimals, numbers[i / 2]);
        cr_assert_str_eq(line.text, written);
    }
}
