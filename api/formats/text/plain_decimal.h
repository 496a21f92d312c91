/* Nearly every item of a JSON tensor is one digit, a point, more digits and a comma. Vectors read that form at once. */
#ifndef QD_API_FORMATS_TEXT_PLAIN_DECIMAL_H
#define QD_API_FORMATS_TEXT_PLAIN_DECIMAL_H

#include <stdint.h>
#include <string.h>

#include "api/formats/text/text.h"

enum { QD_PLAIN_DECIMAL_ROOM = 3 + 32 + 1 }; /* The bytes that are looked at. */

#ifdef __SSE2__
#include <emmintrin.h>

/* Subtracts '0' from 16 bytes, and returns a bit for each that is a digit. */
static inline uint64_t qd_load_digits(const char *at, __m128i *out)
{
    const __m128i nine = _mm_set1_epi8(9);
    *out = _mm_sub_epi8(_mm_loadu_si128((const void *)at), _mm_set1_epi8('0'));
    return (uint64_t)_mm_movemask_epi8(_mm_cmpeq_epi8(_mm_max_epu8(*out, nine), nine));
}

/* What the first `length` of 16 digits are worth after a point. */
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

/* Gives what qd_parse_float would, and returns where the comma is. NULL, which is always safe, leaves it to that. */
static inline const char *qd_read_plain_decimal(const char *at, float *out)
{
    const uint32_t negative = *at == '-';
    at += negative;
    __m128i digits, more_digits;
    const int length =
        __builtin_ctzll(~(qd_load_digits(at + 2, &digits) | qd_load_digits(at + 18, &more_digits) << 16));
    const char *const end = at + 2 + length;
    if (!qd_is_digit(*at) || at[1] != '.' || length == 0 || *end != ',')
        return NULL;

    /* The true value lies between these two. If they round to the same float, so does it. */
    static const double unread[] = {0, 2e-16};
    const double estimate = (*at - '0') + qd_fraction_of(digits, length);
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
