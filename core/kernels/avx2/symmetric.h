/* The commonest plans of all, one-byte codes with no zero point, in fewer instructions than the shared loops take. */
#ifndef QD_CORE_KERNELS_AVX2_SYMMETRIC_H
#define QD_CORE_KERNELS_AVX2_SYMMETRIC_H

#include "core/kernels/avx2/ops.h"

#include "core/kernels/vector/plan.h"

enum { LEAST_SHARING = 8 }; /* How many elements must share a factor, for its inverse to be worth finding. */

/* round(x / factor), with the last vector taken off the divider, which would otherwise set the pace. The true inverse
 * lies between the neighbours of the rounded one, and each step keeps order. So where both neighbours give the same
 * code, the division gives it too. Beside a tie they may not, and then the division is done. */
INLINE void divide_to_ints(const float *factors, const float *inverses, place here, const floats v[VECTORS],
                           ints codes[VECTORS])
{
    enum { LAST = VECTORS - 1 };
    EACH (i) {
        if (i != LAST)
            codes[i] = to_ints(v[i] / parameter(factors, here, i));
    }
    const floats lower = parameter(inverses, here, LAST), upper = (floats)((uints)lower + 2);
    codes[LAST] = to_ints(v[LAST] * lower);
    if (__builtin_expect(mask_bits(codes[LAST] == to_ints(v[LAST] * upper)) != (1U << LANES) - 1, false))
        codes[LAST] = to_ints(v[LAST] / parameter(factors, here, LAST));
}

/* Packing saturates to a byte, so one pair of bounds then clamps the whole block. */
INLINE __m256i clamp_to_bytes(const qd_plan *plan, __m256i first, __m256i second)
{
    const __m256i low = _mm256_set1_epi8((char)(int)plan->low), high = _mm256_set1_epi8((char)(int)plan->high);
    if (plan->codes == QD_I8)
        return in_order(_mm256_max_epi8(low, _mm256_min_epi8(high, _mm256_packs_epi16(first, second))));
    return in_order(_mm256_max_epu8(low, _mm256_min_epu8(high, _mm256_packus_epi16(first, second))));
}

/* NaN, infinities and whatever is beyond int32 convert to the least int32, so the least int16 is the alarm; a very
 * negative u raises it needlessly. */
INLINE bool symmetric_loop(place here, const qd_plan plan, const qd_patch patch, const float *inverses, const float *x,
                           uint8_t *out)
{
    const bool streams = plan.bypass_cache && (uintptr_t)out % BLOCK == 0 && patch.length % BLOCK == 0;
    __m256i least = _mm256_setzero_si256();
    EACH_BLOCK (here, patch) {
        floats v[VECTORS];
        ints codes[VECTORS];
        load_input(&plan, x + here.at, v);
        if (inverses) {
            divide_to_ints(plan.factor, inverses, here, v, codes);
        } else {
            scale_by(plan.factor, plan.divide_by_factor, here, v);
            EACH (i)
                codes[i] = to_ints(v[i]);
        }
        const __m256i first = _mm256_packs_epi32((__m256i)codes[0], (__m256i)codes[1]);
        const __m256i second = _mm256_packs_epi32((__m256i)codes[2], (__m256i)codes[3]);
        least = _mm256_min_epi16(least, _mm256_min_epi16(first, second));
        const __m256i clamped = clamp_to_bytes(&plan, first, second);
        if (streams)
            _mm256_stream_si256((void *)(out + here.at), clamped);
        else
            _mm256_storeu_si256((void *)(out + here.at), clamped);
    }
    if (streams)
        end_streaming();
    return _mm256_movemask_epi8(_mm256_cmpeq_epi16(least, _mm256_set1_epi16(INT16_MIN))) == 0;
}

/* Signed codes get loops with fewer choices left in them. Even from memory, instructions set part of the pace. */
INLINE bool run_symmetric(qd_plan plan, bool divide, const qd_patch *patch, const float *inverses, const float *x,
                          void *codes)
{
    plan.divide_by_factor = divide;
    if (plan.codes != QD_I8)
        return FOR_PATCH(symmetric_loop, true, &plan, patch, inverses, x, codes);
    plan.codes = QD_I8;
    if (plan.prefetch) {
        plan.prefetch = true;
        return FOR_PATCH(symmetric_loop, true, &plan, patch, inverses, x, codes);
    }
    plan.prefetch = plan.bypass_cache = false;
    return FOR_PATCH(symmetric_loop, true, &plan, patch, inverses, x, codes);
}

/* At most QD_TILE `groups`. */
static bool divide_with_inverses(qd_plan plan, qd_patch patch, size_t groups, const float *x, void *codes)
{
    float inverses[QD_TILE];
    plan.factor += patch.group;
    patch.group = 0;
    /* Each is the neighbour nearer to zero. 0 and infinity have a NaN beside them, which leads to the division. */
    for (size_t group = 0; group < groups; group++)
        inverses[group] = qd_float_from_bits(qd_float_bits(1 / plan.factor[group]) - 1);
    return run_symmetric(plan, true, &patch, inverses, x, codes);
}

/* False if it does not apply, or has raised the alarm. The shared loops then have the last word. */
static bool try_symmetric(const qd_plan *plan, const qd_patch *patch, const float *x, void *codes)
{
    if (patch->length < BLOCK || !is_plain(plan) || plan->after || (plan->codes != QD_I8 && plan->codes != QD_U8))
        return false;
    /* Where memory sets the pace, a row of inverses would only crowd the cache. */
    const size_t groups = patch->strided ? patch->length : patch->rows;
    const bool pays = groups * LEAST_SHARING <= qd_patch_count(patch) && !(patch->strided && plan->prefetch);
    if (plan->divide_by_factor && groups <= QD_TILE && pays)
        return divide_with_inverses(*plan, *patch, groups, x, codes);
    if (plan->divide_by_factor)
        return run_symmetric(*plan, true, patch, NULL, x, codes);
    return run_symmetric(*plan, false, patch, NULL, x, codes);
}

static bool quantize_with_shortcut(const qd_plan *plan, const qd_patch *patch, const float *x, void *codes)
{
    return try_symmetric(plan, patch, x, codes) || quantize(plan, patch, x, codes);
}

#endif
