/* The vector operations in AVX-512 F, BW and DQ. avx2/ops.h describes each of them. */
#ifndef QD_CORE_KERNELS_AVX512_OPS_H
#define QD_CORE_KERNELS_AVX512_OPS_H

#include <immintrin.h>

#define LANES 16
#define REGISTERS 32
#define PREFETCHES_IN_ORDER /* See prefetch_in_order. */
#define NARROWER_TABLE qd_kernels_avx2
#include "core/kernels/vector/types.h"

INLINE floats lesser(floats a, floats b)
{
    return _mm512_min_ps(a, b);
}

INLINE floats greater(floats a, floats b)
{
    return _mm512_max_ps(a, b);
}

INLINE floats multiply_add(floats a, floats b, floats c)
{
    return _mm512_fmadd_ps(a, b, c);
}

INLINE doubles greater_doubles(doubles a, doubles b)
{
    return _mm512_max_pd(a, b);
}

INLINE ints greater_ints(ints a, ints b)
{
    return (ints)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

INLINE ints greater_of_pairs(ints a, ints b)
{
    const ints even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    return greater_ints((ints)_mm512_permutex2var_epi32((__m512i)a, (__m512i)even, (__m512i)b),
                        (ints)_mm512_permutex2var_epi32((__m512i)a, (__m512i)(even + 1), (__m512i)b));
}

INLINE floats choose(ints mask, floats if_true, floats if_false)
{
    return (floats)((mask & (ints)if_true) | (~mask & (ints)if_false));
}

INLINE uint32_t mask_bits(ints mask)
{
    return _mm512_movepi32_mask((__m512i)mask);
}

INLINE void fold_range(floats low, floats high, float *least, float *greatest)
{
    *least = _mm512_reduce_min_ps(low);
    *greatest = _mm512_reduce_max_ps(high);
}

/* roundscale keeps as many binary places as the high four bits of its constant say. They are 0 in these three
 * functions, which therefore round to integers. */
INLINE floats round_even(floats v)
{
    return _mm512_roundscale_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

INLINE floats round_down(floats v)
{
    return _mm512_roundscale_ps(v, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}

INLINE floats round_toward_zero(floats v)
{
    return _mm512_roundscale_ps(v, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
}

INLINE ints to_ints(floats v)
{
    return (ints)_mm512_cvtps_epi32(v);
}

INLINE ints load_i8(const void *source)
{
    return (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(source));
}

INLINE ints load_u8(const void *source)
{
    return (ints)_mm512_cvtepu8_epi32(_mm_loadu_si128(source));
}

INLINE ints load_i16(const void *source)
{
    return (ints)_mm512_cvtepi16_epi32(_mm256_loadu_si256(source));
}

INLINE ints load_u16(const void *source)
{
    return (ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256(source));
}

INLINE floats load_f16(const void *source)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256(source));
}

INLINE floats load_f64(const double *source)
{
    const __m256 first = _mm512_cvtpd_ps(_mm512_loadu_pd(source));
    return _mm512_insertf32x8(_mm512_castps256_ps512(first), _mm512_cvtpd_ps(_mm512_loadu_pd(source + 8)), 1);
}

INLINE doubles load_as_doubles(const float *source)
{
    return _mm512_cvtps_pd(_mm256_loadu_ps(source));
}

INLINE void stream(float *out, floats v)
{
    _mm512_stream_ps(out, v);
}

INLINE void end_streaming(void)
{
    _mm_sfence();
}

/* The pack instructions work on each 128-bit quarter separately, so a last step restores the order. */
INLINE __m256i saturate_to_bytes(const ints v[VECTORS], bool is_signed, shorts *least)
{
    const __m512i words = _mm512_packs_epi32((__m512i)v[0], (__m512i)v[1]);
    *least = (shorts)_mm512_min_epi16((__m512i)*least, words);
    const __m512i packed = is_signed ? _mm512_packs_epi16(words, words) : _mm512_packus_epi16(words, words);
    const ints order = {0, 4, 8, 12, 1, 5, 9, 13};
    return _mm512_castsi512_si256(_mm512_permutexvar_epi32((__m512i)order, packed));
}

/* The narrowing instructions in these two functions keep each lane's low bits, and do not saturate. */
INLINE void store_bytes(void *out, const ints v[VECTORS])
{
    EACH (i)
        _mm_storeu_si128((void *)((uint8_t *)out + i * sizeof(__m128i)), _mm512_cvtepi32_epi8((__m512i)v[i]));
}

INLINE void store_words(void *out, const ints v[VECTORS])
{
    EACH (i)
        _mm256_storeu_si256((void *)((uint8_t *)out + i * sizeof(__m256i)), _mm512_cvtepi32_epi16((__m512i)v[i]));
}

#endif
