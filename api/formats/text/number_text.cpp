extern "C" {
#include "api/formats/text/number_text.h"
}

#include <charconv>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#ifdef QD_HAVE_DRAGONBOX
#include <dragonbox/dragonbox.h>
#endif

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "digits are handled eight to a word, the first lowest");

namespace
{

constexpr uint64_t each_byte(uint8_t value)
{
    return 0x0101010101010101U * value;
}

bool is_digit(char c)
{
    return c >= '0' && c <= '9';
}

/* Whether a number that is out of a type's range lies above it: the place of its first digit tells. */
bool is_huge(const char *at, const char *last)
{
    int64_t place = 0;
    while (at < last && *at == '0')
        at++;
    for (; at < last && is_digit(*at); at++)
        place++;
    if (place == 0 && at < last && *at == '.')
        for (at++; at < last && *at == '0'; at++)
            place--;
    while (at < last && (*at | 0x20) != 'e')
        at++;
    if (at == last)
        return place > 0;
    at += at[1] == '+' ? 2 : 1;
    int64_t exponent = 0;
    return std::from_chars(at, last, exponent).ec == std::errc() ? exponent > -place : *at != '-';
}

template <typename Float> __attribute__((noinline)) const char *parse_any(const char *at, const char *last, Float *out)
{
    const bool negative = at < last && *at == '-';
    at += at < last && (negative || *at == '+');
    if (at == last || *at == '-')
        return nullptr;
    Float magnitude = 0;
    const std::from_chars_result result = std::from_chars(at, last, magnitude);
    if (result.ec == std::errc::invalid_argument)
        return nullptr;
    if (result.ec == std::errc::result_out_of_range)
        magnitude = is_huge(at, result.ptr) ? std::numeric_limits<Float>::infinity() : 0;
    *out = negative ? -magnitude : magnitude;
    return std::isnan(magnitude) ? at + strlen("nan") : result.ptr; /* C's "nan(...)" is not ours. */
}

/* The digits among the next eight bytes, as a number padded with zeros to eight digits, and their count added to
 * `length`. `open` is all ones until a byte that is no digit has been seen. No branch: lengths are unpredictable. */
inline double take_eight_digits(const char *at, uint64_t &open, size_t &length)
{
    uint64_t word = 0;
    memcpy(&word, at, sizeof word);
    word ^= each_byte('0');
    const uint64_t others = ((word + each_byte(0x76)) | word) & each_byte(0x80);
    const uint64_t kept = (((others & -others) >> 7) - 1) & open;
    open = static_cast<uint64_t>(static_cast<int64_t>(kept) >> 63);
    length += ((kept & each_byte(1)) * each_byte(1)) >> 56;

    word &= kept;
    word = ((word * (10 * 0x100 + 1)) >> 8) & 0x00FF00FF00FF00FFU;
    word = ((word * (100 * 0x10000 + 1)) >> 16) & 0x0000FFFF0000FFFFU;
    return static_cast<int32_t>((word * (10000 * 0x100000000U + 1)) >> 32);
}

constexpr double powers_of_ten[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                    1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};

enum { MAX_WHOLE_DIGITS = 15, MAX_EXPONENT = 22, QUICK_READ_SIZE = 48 };

/* Reads an ordinary number to within a few units of a double's last place, looking at up to QUICK_READ_SIZE bytes.
 * Returns NULL for any other. */
inline const char *estimate(const char *at, double *out)
{
    const char *const start = at;
    int64_t whole = 0;
    for (; is_digit(*at) && at - start < MAX_WHOLE_DIGITS; at++)
        whole = whole * 10 + (*at - '0');
    if (at == start)
        return nullptr;
    double value = static_cast<double>(whole);
    if (*at == '.') {
        uint64_t open = ~uint64_t{0};
        size_t length = 0;
        value += take_eight_digits(at + 1, open, length) * 1e-8;
        value += take_eight_digits(at + 9, open, length) * 1e-16;
        value += take_eight_digits(at + 17, open, length) * 1e-24;
        at += 1 + length;
    }
    if ((*at | 0x20) == 'e') {
        const bool negative = at[1] == '-';
        at += negative || at[1] == '+' ? 2 : 1;
        if (!is_digit(*at))
            return nullptr;
        int exponent = *at++ - '0';
        if (is_digit(*at))
            exponent = exponent * 10 + (*at++ - '0');
        if (exponent > MAX_EXPONENT)
            return nullptr;
        value = negative ? value / powers_of_ten[exponent] : value * powers_of_ten[exponent];
    }
    *out = value;
    return is_digit(*at) ? nullptr : at;
}

/* significand * 10^exponent, with no zero at the end of the significand. */
struct decimal {
    uint64_t significand;
    int exponent;
};

template <typename Float> decimal shortest_decimal(Float magnitude)
{
#ifdef QD_HAVE_DRAGONBOX
    const auto found = jkj::dragonbox::to_decimal(magnitude, jkj::dragonbox::policy::sign::ignore);
    return {found.significand, found.exponent};
#else
    char text[QD_NUMBER_TEXT_SIZE];
    const char *const end = std::to_chars(text, text + sizeof text, magnitude, std::chars_format::scientific).ptr;
    decimal found = {0, 1};
    const char *at = text;
    for (; *at != 'e'; at++)
        if (*at != '.')
            found = {found.significand * 10 + static_cast<uint64_t>(*at - '0'), found.exponent - 1};
    int exponent = 0;
    std::from_chars(at + (at[1] == '+' ? 2 : 1), end, exponent);
    return {found.significand, found.exponent + exponent};
#endif
}

/* A number below 10^8 as eight digits, one to a byte. */
inline uint64_t spread_eight_digits(uint64_t number)
{
    const uint64_t fours = number / 10000 | (number % 10000) << 32;
    const uint64_t hundreds = ((fours * 10486) >> 20) & 0x0000007F0000007FU;
    const uint64_t pairs = hundreds | (fours - hundreds * 100) << 16;
    const uint64_t tens = ((pairs * 103) >> 10) & 0x000F000F000F000FU;
    return tens | (pairs - tens * 10) << 8;
}

inline void put_word(char *out, uint64_t word)
{
    memcpy(out, &word, sizeof word);
}

/* Lays any number out as Python does: plain from 0.0001 to below 10^16, else with an exponent of two digits or more. */
__attribute__((noinline)) char *lay_out(decimal number, char *out)
{
    char digits[QD_NUMBER_TEXT_SIZE];
    const int count = static_cast<int>(std::to_chars(digits, digits + sizeof digits, number.significand).ptr - digits);
    const int point = count + number.exponent;
    const bool plain = point > -4 && point <= 16;
    const int before_point = plain ? point : 1;
    const int end = plain && count <= point ? point + 1 : count;
    for (int i = before_point > 0 ? 0 : before_point - 1; i < end; i++) {
        if (i == before_point)
            *out++ = '.';
        *out++ = i >= 0 && i < count ? digits[i] : '0';
    }
    if (plain)
        return out;
    const int exponent = std::abs(point - 1);
    *out++ = 'e';
    *out++ = point > 0 ? '+' : '-';
    if (exponent < 10)
        *out++ = '0';
    return std::to_chars(out, out + 3, exponent).ptr;
}

/* The same for a float from 0.0001 to below 10^7, which has at most 12 decimals, without a branch on its length. */
inline char *lay_out_plain_float(decimal number, uint32_t whole, char *out)
{
    const uint64_t whole_digits = spread_eight_digits(whole);
    const int leading_zeros = __builtin_ctzll(whole_digits | uint64_t{1} << 56) / 8;
    put_word(out, (whole_digits | each_byte('0')) >> (8 * leading_zeros));
    out += 8 - leading_zeros;
    *out++ = '.';

    const int decimals = -number.exponent;
    const auto scale = [](int power) { return static_cast<uint64_t>(static_cast<int64_t>(powers_of_ten[power])); };
    const uint64_t fraction = (number.significand - whole * scale(decimals)) * scale(16 - decimals);
    put_word(out, spread_eight_digits(fraction / 100000000) | each_byte('0'));
    put_word(out + 8, spread_eight_digits(fraction % 100000000) | each_byte('0'));
    return out + decimals;
}

} // namespace

const char *qd_parse_float(const char *first, const char *last, float *out)
{
    if (last - first >= QUICK_READ_SIZE) {
        const bool negative = *first == '-';
        double magnitude = 0;
        if (const char *const end = estimate(first + negative, &magnitude)) {
            /* The true value lies between these two. If they round to the same float, so does it. */
            const float below = static_cast<float>(magnitude * (1 - 0x1p-48));
            const float above = static_cast<float>(magnitude * (1 + 0x1p-48));
            if (below == above) {
                uint32_t bits = 0;
                memcpy(&bits, &below, sizeof bits);
                bits |= static_cast<uint32_t>(negative) << 31;
                memcpy(out, &bits, sizeof bits);
                return end;
            }
        }
    }
    return parse_any(first, last, out);
}

const char *qd_parse_double(const char *first, const char *last, double *out)
{
    /* Doubles are mostly read for codes, which are short integers and so exact. */
    const bool negative = first < last && *first == '-';
    const char *const start = first + negative;
    const char *at = start;
    int64_t whole = 0;
    for (; at < last && is_digit(*at) && at - start < MAX_WHOLE_DIGITS; at++)
        whole = whole * 10 + (*at - '0');
    if (at == start || (at < last && (is_digit(*at) || *at == '.' || (*at | 0x20) == 'e')))
        return parse_any(first, last, out);
    *out = static_cast<double>(whole) * (1 - 2 * negative);
    return at;
}

char *qd_print_float(float value, char *out)
{
    *out = '-';
    out += std::signbit(value);
    const float magnitude = std::fabs(value);
    if (magnitude == 0)
        return static_cast<char *>(mempcpy(out, "0.0", 3));
    const decimal number = shortest_decimal(magnitude);
    if (magnitude < 1e-4F || magnitude >= 1e7F || number.exponent >= 0)
        return lay_out(number, out);
    return lay_out_plain_float(number, static_cast<uint32_t>(magnitude), out);
}

char *qd_print_double(double value, char *out)
{
    *out = '-';
    out += std::signbit(value);
    return lay_out(value == 0 ? decimal{0, 0} : shortest_decimal(std::fabs(value)), out);
}
