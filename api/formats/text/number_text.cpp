/* This file is C++ for the sake of <charconv>, whose conversions are exact and ignore the locale. */
extern "C" {
#include "api/formats/text/number_text.h"
}

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <limits>

namespace
{

bool is_digit(char c)
{
    return c >= '0' && c <= '9';
}

bool is_exponent_mark(char c)
{
    return c == 'e' || c == 'E';
}

/* from_chars reports overflow and underflow alike. This tells them apart: the number overflowed if its first nonzero
 * digit is left of the point once the exponent has been applied. */
bool is_overflow(const char *first, const char *last)
{
    const char *const e = std::find_if(first, last, is_exponent_mark);
    const int64_t place = std::find(first, e, '.') - std::find_if(first, e, [](char c) { return c > '0'; });
    if (e == last)
        return place > 0;
    int64_t exponent = 0;
    const bool exponent_fits = std::from_chars(e + (e[1] == '+' ? 2 : 1), last, exponent).ec == std::errc();
    return exponent_fits ? exponent > -place : e[1] != '-';
}

template <typename Float> __attribute__((noinline)) const char *parse_any(const char *at, const char *last, Float *out)
{
    /* The sign is read here because from_chars refuses a plus sign. */
    const bool negative = at < last && *at == '-';
    at += at < last && (negative || *at == '+');
    if (at == last || *at == '-')
        return nullptr;
    Float magnitude = 0;
    const std::from_chars_result result = std::from_chars(at, last, magnitude);
    if (result.ec == std::errc::invalid_argument)
        return nullptr;
    if (result.ec == std::errc::result_out_of_range)
        magnitude = is_overflow(at, result.ptr) ? std::numeric_limits<Float>::infinity() : 0;
    *out = negative ? -magnitude : magnitude;
    /* from_chars also takes C's "nan(123)". The brackets are left unread, so that the caller refuses them. */
    return std::isnan(magnitude) ? at + strlen("nan") : result.ptr;
}

/* Codes and pixels are short integers. This loop reads one in 10 ns, where from_chars takes 19 ns. */
template <typename Float> const char *parse(const char *first, const char *last, Float *out)
{
    const bool negative = first < last && *first == '-';
    const char *const digits = first + negative;
    const char *at = digits;
    int32_t whole = 0;
    for (; at < last && is_digit(*at) && at - digits < std::numeric_limits<int32_t>::digits10; at++)
        whole = whole * 10 + (*at - '0');
    if (at == digits || (at < last && (is_digit(*at) || *at == '.' || is_exponent_mark(*at))))
        return parse_any(first, last, out);
    *out = static_cast<Float>(whole) * static_cast<Float>(1 - 2 * negative);
    return at;
}

/* Prints as Python does: without an exponent for 0 and for magnitudes from 0.0001 to just under 10^16, and otherwise
 * with one. The fixed format of to_chars is not used, as it prints a large float's exact digits: 999999986991104 for
 * 1e15. */
template <typename Float> char *print(Float value, char *out)
{
    char *const end = std::to_chars(out, out + QD_NUMBER_TEXT_SIZE, value, std::chars_format::scientific).ptr;
    out += *out == '-';
    char *const e = std::find(out, end, 'e');
    int exponent = 0;
    std::from_chars(e + (e[1] == '+' ? 2 : 1), end, exponent);
    if (exponent < -4 || exponent >= 16)
        return end;

    /* Place 0 is the first significant digit. Zeros fill the places between the digits and the point. */
    char digits[QD_NUMBER_TEXT_SIZE];
    const int count = static_cast<int>(std::remove_copy(out, e, digits, '.') - digits);
    for (int place = std::min(exponent, 0); place < std::max(count, exponent + 2); place++) {
        *out++ = place >= 0 && place < count ? digits[place] : '0';
        if (place == exponent)
            *out++ = '.';
    }
    return out;
}

} // namespace

const char *qd_parse_float(const char *first, const char *last, float *out)
{
    return parse(first, last, out);
}

const char *qd_parse_double(const char *first, const char *last, double *out)
{
    return parse(first, last, out);
}

char *qd_print_float(float value, char *out)
{
    return print(value, out);
}

char *qd_print_double(double value, char *out)
{
    return print(value, out);
}

char *qd_print_unsigned(uint64_t value, char *out)
{
    return std::to_chars(out, out + std::numeric_limits<uint64_t>::digits10 + 1, value).ptr;
}
