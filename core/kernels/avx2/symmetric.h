/* A faster quantize kernel for the most common plans: one-byte integer codes with no zero point. It serves AVX2 and
 * AVX-512, in both of which a block's codes fill 256 bits. For AVX-512, include its ops.h before this file. */
#ifndef QD_CORE_KERNELS_AVX2_SYMMETRIC_H
#define QD_CORE_KERNELS_AVX2_SYMMETRIC_H

#ifndef LANES
#include "core/kernels/avx2/ops.h"
#endif

#include "core/kernels/vector/plan.h"

/* Computing a factor's inverse pays off only if at least this many elements share the factor. */
enum { LEAST_SHARING = 8 };

/* Computes round(x / factor) for a block. Division is the bottleneck, so the last vector is multiplied instead, by the
 * float just below 1 / factor and by the float just above it. The exact inverse lies between those two, and multiplying
 * and rounding preserve order. So if both products give the same code, division would give that code too. Near a tie
 * they may differ, and then the vector is divided after all. */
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

/* Packs a block's codes into bytes, and clamps them to the plan's bounds. Packing saturates, so the clamp can come
 * after it. By then the whole block is one vector, and is clamped at once. */
INLINE __m256i clamp_to_bytes(const qd_plan *plan, const ints codes[VECTORS], shorts *least)
{
    const __m256i low = _mm256_set1_epi8((char)(int)plan->low), high = _mm256_set1_epi8((char)(int)plan->high);
    if (plan->codes == QD_I8)
        return _mm256_max_epi8(low, _mm256_min_epi8(high, saturate_to_bytes(codes, true, least)));
    return _mm256_max_epu8(low, _mm256_min_epu8(high, saturate_to_bytes(codes, false, least)));
}

/* Returns false if an input might be NaN or infinite. NaN, infinities and values beyond int32 all convert to INT32_MIN,
 * which packs to INT16_MIN, so that is what the loop looks for. A finite but very negative value also gives false, and
 * the general kernel then redoes the patch. */
INLINE bool symmetric_loop(place here, const qd_plan plan, const qd_patch patch, const float *inverses, const float *x,
                           uint8_t *out)
{
    const bool streams = plan.bypass_cache && (uintptr_t)out % BLOCK == 0 && patch.length % BLOCK == 0;
    shorts least = {0};
    EACH_BLOCK (here, patch) {
        floats v[VECTORS];
        ints codes[VECTORS];
        load_input(&plan, here, x + here.at, false, v);
        if (inverses) {
            divide_to_ints(plan.factor, inverses, here, v, codes);
        } else {
            scale_by(plan.factor, plan.divide_by_factor, here, v);
            EACH (i)
                codes[i] = to_ints(v[i]);
        }
        const __m256i clamped = clamp_to_bytes(&plan, codes, &least);
        if (streams)
            _mm256_stream_si256((void *)(out + here.at), clamped);
        else
            _mm256_storeu_si256((void *)(out + here.at), clamped);
    }
    if (streams)
        end_streaming();
    return mask_bits((ints)(least == INT16_MIN) != 0) == 0;
}

/* The assignments below look redundant, but each turns a member of the plan into a constant, so that the compiler makes
 * a copy of the loop without that branch. Fewer instructions help even when the input comes from main memory. */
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

/* `groups` is the number of groups in the patch, and must be at most QD_TILE. */
static bool divide_with_inverses(qd_plan plan, qd_patch patch, size_t groups, const float *x, void *codes)
{
    float inverses[QD_TILE];
    plan.factor += patch.group;
    patch.group = 0;
    /* Stores the float next to 1 / factor on the side of zero. If 1 / factor is 0 or infinite, one of its two
     * neighbours is a NaN, which makes divide_to_ints divide. */
    for (size_t group = 0; group < groups; group++)
        inverses[group] = qd_float_from_bits(qd_float_bits(1 / plan.factor[group]) - 1);
    return run_symmetric(plan, true, &patch, inverses, x, codes);
}

/* Returns false if the shortcut does not suit the plan, or met a value that might be NaN or infinite. The caller then
 * runs the general kernel. */
static bool try_symmetric(const qd_plan *plan, const qd_patch *patch, const float *x, void *codes)
{
    if (patch->length < BLOCK || !is_plain(plan) || plan->after || (plan->codes != QD_I8 && plan->codes != QD_U8))
        return false;
    /* A strided patch that is read from main memory gains nothing from inverses, which would only take up cache. */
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
