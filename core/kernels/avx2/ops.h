/* The operations that the loops of kernels/vector need from an instruction set, here in AVX2, F16C and FMA. The
 * comments in this file define them for the other instruction sets too. */
#ifndef QD_CORE_KERNELS_AVX2_OPS_H
#define QD_CORE_KERNELS_AVX2_OPS_H

#include <immintrin.h>

#define LANES 8
#define REGISTERS 16
#define NARROWER_TABLE qd_kernels_scalar /* Finds the range of rows that are shorter than one vector. */
#include "core/kernels/vector/types.h"

/* These must equal `a < b ? a : b` and `a > b ? a : b` exactly, also for NaN and for zeros of either sign. */
INLINE floats lesser(floats a, floats b)
{
    return _mm256_min_ps(a, b);
}

INLINE floats greater(floats a, floats b)
{
    return _mm256_max_ps(a, b);
}

/* a * b + c, rounded once, as by fmaf. */
INLINE floats multiply_add(floats a, floats b, floats c)
{
    return _mm256_fmadd_ps(a, b, c);
}

INLINE doubles greater_doubles(doubles a, doubles b)
{
    return _mm256_max_pd(a, b);
}

INLINE ints greater_ints(ints a, ints b)
{
    return (ints)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

/* The greater of each two neighbouring lanes, first those of `a` and then those of `b`. */
INLINE ints greater_of_pairs(ints a, ints b)
{
    const ints even = (ints)_mm256_shuffle_ps((__m256)a, (__m256)b, 0x88);
    const ints odd = (ints)_mm256_shuffle_ps((__m256)a, (__m256)b, 0xdd);
    return (ints)_mm256_permute4x64_epi64((__m256i)greater_ints(even, odd), 0xd8);
}

INLINE floats choose(ints mask, floats if_true, floats if_false)
{
    return _mm256_blendv_ps(if_false, if_true, (__m256)mask);
}

/* Returns an integer whose bit i is set if lane i of the mask is true. */
INLINE uint32_t mask_bits(ints mask)
{
    return (uint32_t)_mm256_movemask_ps((__m256)mask);
}

/* Finds the least lane of `low` and the greatest lane of `high`. Neither may hold NaN. */
INLINE void fold_range(floats low, floats high, float *least, float *greatest)
{
    /* The greatest of `high` is minus the least of `-high`, so one series of minimums finds both. */
    high = -high;
    floats both = lesser(_mm256_blend_ps(low, high, 0xf0), _mm256_permute2f128_ps(low, high, 0x21));
    both = lesser(both, _mm256_permute_ps(both, 0x4e));
    both = lesser(both, _mm256_permute_ps(both, 0xb1));
    *least = both[0];
    *greatest = -both[4];
}

INLINE floats round_even(floats v)
{
    return _mm256_round_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

INLINE floats round_down(floats v)
{
    return _mm256_round_ps(v, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}

INLINE floats round_toward_zero(floats v)
{
    return _mm256_round_ps(v, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
}

/* Rounds to the nearest integer, ties to even. For a value outside int32 the result is unspecified. */
INLINE ints to_ints(floats v)
{
    return (ints)_mm256_cvtps_epi32(v);
}

INLINE ints load_i8(const void *source)
{
    return (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(source));
}

INLINE ints load_u8(const void *source)
{
    return (ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64(source));
}

INLINE ints load_i16(const void *source)
{
    return (ints)_mm256_cvtepi16_epi32(_mm_loadu_si128(source));
}

INLINE ints load_u16(const void *source)
{
    return (ints)_mm256_cvtepu16_epi32(_mm_loadu_si128(source));
}

INLINE floats load_f16(const void *source)
{
    return _mm256_cvtph_ps(_mm_loadu_si128(source));
}

INLINE floats load_f64(const double *source)
{
    return _mm256_set_m128(_mm256_cvtpd_ps(_mm256_loadu_pd(source + 4)), _mm256_cvtpd_ps(_mm256_loadu_pd(source)));
}

/* Loads LANES / 2 floats, and widens them. */
INLINE doubles load_as_doubles(const float *source)
{
    return _mm256_cvtps_pd(_mm_loadu_ps(source));
}

/* `stream` stores without filling the caches, to an address that is aligned to a vector. Call end_streaming after the
 * last such store, so that other threads see the data. */
INLINE void stream(float *out, floats v)
{
    _mm256_stream_ps(out, v);
}

INLINE void end_streaming(void)
{
    _mm_sfence();
}

/* AVX2's pack instructions work on each 128-bit half separately, so two rounds of packing shuffle a block's bytes. This
 * restores their order. Other instruction sets need not define it. */
INLINE __m256i in_order(__m256i packed)
{
    return _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

/* For symmetric.h alone. Narrows a block to 16 bits and then to 8, with saturation. Each lane of `least` is lowered to
 * some of the 16-bit values, and together the lanes cover them all. */
INLINE __m256i saturate_to_bytes(const ints v[VECTORS], bool is_signed, shorts *least)
{
    const __m256i first = _mm256_packs_epi32((__m256i)v[0], (__m256i)v[1]);
    const __m256i second = _mm256_packs_epi32((__m256i)v[2], (__m256i)v[3]);
    *least = (shorts)_mm256_min_epi16((__m256i)*least, _mm256_min_epi16(first, second));
    return in_order(is_signed ? _mm256_packs_epi16(first, second) : _mm256_packus_epi16(first, second));
}

/* Stores the low byte of each lane of a block. The values must be in -128..255. */
INLINE void store_bytes(void *out, const ints v[VECTORS])
{
    const __m256i low_byte = _mm256_set1_epi16(0xff);
    const __m256i first = _mm256_packs_epi32((__m256i)v[0], (__m256i)v[1]);
    const __m256i second = _mm256_packs_epi32((__m256i)v[2], (__m256i)v[3]);
    _mm256_storeu_si256(out, in_order(_mm256_packus_epi16(first & low_byte, second & low_byte)));
}

/* A faster form of the function in vector/common.h, which other instruction sets need not define. Packing with
 * saturation keeps a sign, so the signs of the whole block can be put in place at once, as bytes. */
#define HAS_STORE_SIGNED_BYTES
INLINE void store_signed_bytes(void *out, const ints v[VECTORS], const floats signs[VECTORS], int sign_bit)
{
    __m256i words[2], signed_words[2];
    for (size_t i = 0; i < 2; i++) {
        words[i] = _mm256_packus_epi32((__m256i)(v[2 * i] & 0xff), (__m256i)(v[2 * i + 1] & 0xff));
        signed_words[i] = _mm256_packs_epi32((__m256i)signs[2 * i], (__m256i)signs[2 * i + 1]);
    }
    const __m256i top_bits = _mm256_packs_epi16(signed_words[0], signed_words[1]) & _mm256_set1_epi8(INT8_MIN);
    const __m256i placed = (__m256i)((uints)top_bits >> (7 - sign_bit));
    _mm256_storeu_si256(out, in_order(_mm256_packus_epi16(words[0], words[1]) | placed));
}

/* Stores the low two bytes of each lane of a block. */
INLINE void store_words(void *out, const ints v[VECTORS])
{
    for (size_t i = 0; i < 2; i++) {
        const __m256i words = _mm256_packus_epi32((__m256i)(v[2 * i] & 0xffff), (__m256i)(v[2 * i + 1] & 0xffff));
        _mm256_storeu_si256((void *)((uint8_t *)out + i * sizeof words), _mm256_permute4x64_epi64(words, 0xd8));
    }
}

#endif
