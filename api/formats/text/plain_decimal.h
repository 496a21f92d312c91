/* A shortcut for reading the numbers of a JSON tensor. It handles only the usual form, "-0.1234567,": digits, a point,
 * more digits and a comma. That takes it 10 ns, where the general reader, qd_parse_float, takes over 30. */
#ifndef QD_API_FORMATS_TEXT_PLAIN_DECIMAL_H
#define QD_API_FORMATS_TEXT_PLAIN_DECIMAL_H

#include <stdint.h>
#include <string.h>

#include "api/formats/text/text.h"

enum {
    QD_PLAIN_DECIMAL_WHOLE_DIGITS = 7,
    /* The most bytes that the reader looks at: a sign, the whole digits, a point, 32 decimals and a comma. */
    QD_PLAIN_DECIMAL_ROOM = 1 + QD_PLAIN_DECIMAL_WHOLE_DIGITS + 1 + 32 + 1,
};

#ifdef __SSE2__
#include <emmintrin.h>

/* Loads 16 bytes into `out`, and subtracts '0' from each. Returns a mask in which bit i is set if byte i is a digit. */
static inline uint64_t qd_load_digits(const char *at, __m128i *out)
{
    const __m128i nine = _mm_set1_epi8(9);
    *out = _mm_sub_epi8(_mm_loadu_si128((const void *)at), _mm_set1_epi8('0'));
    return (uint64_t)_mm_movemask_epi8(_mm_cmpeq_epi8(_mm_max_epu8(*out, nine), nine));
}

/* Returns the first `length` of 16 digits as a fraction: 2, 5 gives 0.25. Neighbours are joined into numbers of two
 * digits, then four, then eight. */
static inline double qd_fraction_of(__m128i digits, int length)
{
    const __m128i places = _mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    digits = _mm_and_si128(digits, _mm_cmplt_epi8(places, _mm_set1_epi8((char)length)));
    const __m128i twos = _mm_srli_epi16(_mm_mullo_epi16(digits, _mm_set1_epi16(10 << 8 | 1)), 8);
    const __m128i fours = _mm_madd_epi16(twos, _mm_set1_epi32(1 << 16 | 100));
    const __m128i eights = _mm_madd_epi16(_mm_packs_epi32(fours, fours), _mm_set1_epi32(1 << 16 | 10000));
    const __m128d parts = _mm_mul_pd(_mm_cvtepi32_pd(eights), _mm_setr_pd(1e-8, 1e-16));
    return parts[0] + parts[1];
}

/* Reads the number at `at` into `out`, and returns where the comma after it is. QD_PLAIN_DECIMAL_ROOM bytes must be
 * readable at `at`. The result is the same as qd_parse_float's. Returns NULL if the text has another form, or lies so
 * near halfway between two floats that the shortcut cannot tell which way it rounds. The caller then uses
 * qd_parse_float. */
static inline const char *qd_read_plain_decimal(const char *at, float *out)
{
    const uint32_t negative = *at == '-';
    at += negative;
    if (!qd_is_digit(*at))
        return NULL;
    int whole = *at++ - '0';
    for (int count = 1; __builtin_expect(*at != '.', 0); count++) {
        if (!qd_is_digit(*at) || whole == 0 || count == QD_PLAIN_DECIMAL_WHOLE_DIGITS)
            return NULL;
        whole = whole * 10 + (*at++ - '0');
    }
    __m128i digits, more_digits;
    const int length =
        __builtin_ctzll(~(qd_load_digits(at + 1, &digits) | qd_load_digits(at + 17, &more_digits) << 16));
    const char *const end = at + 1 + length;
    if (length == 0 || *end != ',')
        return NULL;

    /* `estimate` is not exact: its arithmetic rounds, and it leaves out any decimals after the 16th. So the number is
     * rounded to float twice, from just below and from just above. If the two agree, that float is the right one. */
    static const double unread[] = {0, 2e-16};
    const double estimate = whole + qd_fraction_of(digits, length);
    const float below = (float)(estimate * (1 - 0x1p-48));
    const float above = (float)(estimate * (1 + 0x1p-48) + unread[length > 16]);
    uint32_t bits = 0;
    memcpy(&bits, &below, sizeof bits);
    bits |= negative << 31;
    memcpy(out, &bits, sizeof bits);
    return below == above ? end : NULL;
}
#else
static inline const char *qd_read_plain_decimal(const char *at, const float *out)
{
    (void)at, (void)out;
    return NULL;
}
#endif

#endif
