/* Checks float text against the C library. `float_text_sweep STEP [FIRST]` takes every STEPth of the 2^32 floats, so
 * `float_text_sweep 1` takes all, and `2 0` beside `2 1` shares them between two cores. */
#include <inttypes.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api/formats/text/number_text.h"
#include "api/formats/text/plain_decimal.h"

/* printf is slow, so the checks that need it are made on one float in this many of those taken. */
enum { THOROUGH_EVERY = 31, TEXT_SIZE = 256 };

static uint32_t bits_of(float value)
{
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* The fast reader may decline any text, but a number that it does read must be right. */
static bool plain_reader_agrees(char text[TEXT_SIZE], float expected)
{
    char *const end = text + strlen(text);
    float found = 0;
    *end = ',';
    const char *const comma = qd_read_plain_decimal(text, &found);
    *end = '\0';
    return !comma || (comma == end && bits_of(found) == bits_of(expected));
}

static bool reads_as(char text[TEXT_SIZE], float expected)
{
    const char *const end = text + strlen(text);
    float found = 0;
    return qd_parse_float(text, end, &found) == end && bits_of(found) == bits_of(expected) &&
           plain_reader_agrees(text, expected);
}

static int count_significant_digits(const char *text)
{
    int count = 0;
    int without_last_zeros = 0;
    for (text += strspn(text, "-0."); *text && *text != 'e'; text++) {
        count += *text != '.';
        without_last_zeros = *text > '0' ? count : without_last_zeros;
    }
    return without_last_zeros;
}

/* The two checks below return what is wrong with the text that they leave in `text`, or NULL if nothing is. */
static const char *check_round_trip(float value, char text[TEXT_SIZE])
{
    *qd_print_float(value, text) = '\0';
    if (!strpbrk(text, ".e"))
        return "has no point and no exponent";
    if (bits_of(strtof(text, NULL)) != bits_of(value))
        return "is another float to strtof";
    return reads_as(text, value) ? NULL : "is not read back";
}

static const char *check_thoroughly(float value, char text[TEXT_SIZE])
{
    const int digits = count_significant_digits(text);
    snprintf(text, TEXT_SIZE, "%.*e", digits - 2, (double)value);
    if (digits > 1 && strtof(text, NULL) == value)
        return "is shorter than what was printed";

    /* Halfway to the next float is where a reader that rounds twice goes wrong. */
    const double halfway = ((double)value + nextafterf(value, 0)) / 2;
    static const int precisions[] = {9, 14, 16, 17, 19, 23, 120};
    for (size_t i = 0; i < sizeof precisions / sizeof *precisions; i++) {
        snprintf(text, TEXT_SIZE, "%.*g", precisions[i], halfway);
        if (!reads_as(text, strtof(text, NULL)))
            return "is not read as strtof reads it";
    }
    snprintf(text, TEXT_SIZE, "%.17g", (double)value);
    return reads_as(text, value) ? NULL : "is not read as the float that it was widened from";
}

int main(int argc, char **argv)
{
    const uint64_t step = argc > 1 ? strtoul(argv[1], NULL, 10) : 0;
    if (step == 0 || step > UINT32_MAX || argc > 3) {
        fputs("Usage: float_text_sweep STEP [FIRST]\n", stderr);
        return 2;
    }
    uint64_t checked = 0;
    char text[TEXT_SIZE] = "";
    for (uint64_t next = argc > 2 ? strtoul(argv[2], NULL, 10) : 0; next <= UINT32_MAX; next += step) {
        const uint32_t bits = (uint32_t)next;
        float value = 0;
        memcpy(&value, &bits, sizeof value);
        if (!isfinite(value))
            continue;
        const char *fault = check_round_trip(value, text);
        if (!fault && checked % THOROUGH_EVERY == 0)
            fault = check_thoroughly(value, text);
        if (fault) {
            printf("float 0x%08" PRIx32 ": %s %s\n", bits, text, fault);
            return 1;
        }
        checked++;
    }
    printf("%" PRIu64 " finite floats agree with strtof and round-trip\n", checked);
    return checked == 0;
}
