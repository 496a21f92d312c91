/* The AVX-512 and VNNI intrinsics, for a CPU with AVX2 alone: SIMDe's, and those that SIMDe 0.7 lacks. */
#ifndef QD_TESTS_KERNELS_EMULATED_INTRINSICS_H
#define QD_TESTS_KERNELS_EMULATED_INTRINSICS_H

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Defines a function that converts each lane in turn. `value` is the lane. */
#define BY_LANE(name, lanes, from_vector, from_lane, to_vector, to_lane, expression)                                   \
    static inline to_vector name(from_vector vector)                                                                   \
    {                                                                                                                  \
        from_lane from[lanes];                                                                                         \
        to_lane to[lanes];                                                                                             \
        to_vector result;                                                                                              \
        _Static_assert(sizeof from == sizeof vector && sizeof to == sizeof result, "the lanes fill both vectors");     \
        memcpy(from, &vector, sizeof from);                                                                            \
        for (size_t i = 0; i < (lanes); i++) {                                                                         \
            const from_lane value = from[i];                                                                           \
            to[i] = (to_lane)(expression);                                                                             \
        }                                                                                                              \
        memcpy(&result, to, sizeof result);                                                                            \
        return result;                                                                                                 \
    }

BY_LANE(emulated_cvtps_epi32, 16, simde__m512, float, simde__m512i, int32_t, _mm_cvtss_si32(_mm_set_ss(value)))
BY_LANE(emulated_cvtepi8_epi32, 16, __m128i, int8_t, simde__m512i, int32_t, value)
BY_LANE(emulated_cvtepu8_epi32, 16, __m128i, uint8_t, simde__m512i, int32_t, value)
BY_LANE(emulated_cvtepi16_epi32, 16, __m256i, int16_t, simde__m512i, int32_t, value)
BY_LANE(emulated_cvtepu16_epi32, 16, __m256i, uint16_t, simde__m512i, int32_t, value)
BY_LANE(emulated_cvtepi32_epi8, 16, simde__m512i, uint32_t, __m128i, uint8_t, value)
BY_LANE(emulated_cvtepi32_epi16, 16, simde__m512i, uint32_t, __m256i, uint16_t, value)
BY_LANE(emulated_cvtph_ps, 16, __m256i, uint16_t, simde__m512, float, _cvtsh_ss(value))
BY_LANE(emulated_cvtpd_ps, 8, simde__m512d, double, __m256, float, value)
BY_LANE(emulated_cvtps_pd, 8, __m256, float, simde__m512d, double, value)

static inline float emulated_reduce(simde__m512 vector, int greatest)
{
    float lanes[16];
    memcpy(lanes, &vector, sizeof lanes);
    float result = lanes[0];
    for (size_t i = 1; i < 16; i++)
        result = (greatest ? result > lanes[i] : result < lanes[i]) ? result : lanes[i];
    return result;
}

/* The instruction faults on an address that is not aligned. */
static inline void emulated_stream_ps(float *out, simde__m512 vector)
{
    if ((uintptr_t)out % sizeof vector != 0)
        abort();
    memcpy(out, &vector, sizeof vector);
}

/* Later releases of SIMDe have some of these. */
#undef _mm512_cvtps_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepi16_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi8
#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtph_ps
#undef _mm512_cvtpd_ps
#undef _mm512_cvtps_pd
#undef _mm512_reduce_min_ps
#undef _mm512_reduce_max_ps
#undef _mm512_stream_ps
#undef _mm256_dpbusd_avx_epi32

#define _mm512_cvtps_epi32 emulated_cvtps_epi32
#define _mm512_cvtepi8_epi32 emulated_cvtepi8_epi32
#define _mm512_cvtepu8_epi32 emulated_cvtepu8_epi32
#define _mm512_cvtepi16_epi32 emulated_cvtepi16_epi32
#define _mm512_cvtepu16_epi32 emulated_cvtepu16_epi32
#define _mm512_cvtepi32_epi8 emulated_cvtepi32_epi8
#define _mm512_cvtepi32_epi16 emulated_cvtepi32_epi16
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_cvtpd_ps emulated_cvtpd_ps
#define _mm512_cvtps_pd emulated_cvtps_pd
#define _mm512_reduce_min_ps(vector) emulated_reduce(vector, 0)
#define _mm512_reduce_max_ps(vector) emulated_reduce(vector, 1)
#define _mm512_stream_ps emulated_stream_ps
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32 /* The same instruction, in another encoding. */

/* SIMDe 0.7 shifts the immediate without putting it in parentheses. */
#undef _mm512_roundscale_ps
#define _mm512_roundscale_ps(vector, immediate) simde_mm512_roundscale_ps(vector, (immediate))

#endif
