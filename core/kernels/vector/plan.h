/* The kernels that run a plan over a patch: quantize, dequantize, fake-quantize and the gradient. Each chooses one of
 * the compiled copies of its loop, which plan_steps.h describes. */
#ifndef QD_CORE_KERNELS_VECTOR_PLAN_H
#define QD_CORE_KERNELS_VECTOR_PLAN_H

#include "core/kernels/vector/plan_steps.h"

/* The loop returns false if it sees a NaN or an infinity. To save time, the plain copy checks only the unclamped
 * codes, which are not finite if the input is not. They are also infinite when a finite input merely overflows and
 * should be clamped, so after a false the caller runs the general copy, which tells the two apart. */
INLINE bool quantize_loop(place here, const qd_plan plan, const qd_patch patch, const float *x, void *codes)
{
    ints alarm = {0};
    EACH_BLOCK (here, patch) {
        floats v[VECTORS];
        load_input(&plan, here, x + here.at, false, v);
        if (!here.plain)
            watch(&alarm, v);
        to_unclamped_codes(&plan, here, v);
        if (!here.plain)
            clamp_codes(&plan, v);
        watch(&alarm, v);
        store_codes(&plan, here, v, codes);
    }
    return is_silent(alarm);
}

/* The copies of the loop for one-byte integer codes, the commonest case, with the rounding, the type of the codes and
 * whether to divide all fixed at compile time. */
INLINE bool quantize_to_bytes(qd_plan plan, bool divide, const qd_patch *patch, const float *x, void *codes)
{
    plan.codes = QD_U8; /* Signed codes are stored the same way. */
    plan.divide_by_factor = divide;
    if (plan.after) {
        plan.rounding = QD_ROUND_EVEN;
        return FOR_PATCH(quantize_loop, true, &plan, patch, x, codes);
    }
    /* With no zero point to add, the separate rounding step can be left out: the bounds are integers, and the
     * conversion to integers after the clamp rounds to even anyway. QD_ROUND_TO_FORMAT is set only because it makes the
     * loop skip that step. No float format is involved. */
    plan.rounding = QD_ROUND_TO_FORMAT;
    return FOR_PATCH(quantize_loop, true, &plan, patch, x, codes);
}

INLINE bool quantize_short_rows(qd_plan plan, size_t length, bool divide, unsigned quirks, const qd_patch *patch,
                                const float *x, void *codes)
{
    plan.divide_by_factor = divide;
    plan.quirks = quirks;
    return FOR_JOINED(quantize_loop, length, true, &plan, patch, x, codes);
}

/* The copies of the loop for a float dtype. With a scale for every 16 or 32 elements the loop is bound by its
 * instructions, so each way in which the block-scaled dtypes round has a copy without branches. */
INLINE bool quantize_to_floats(qd_plan plan, qd_element element, const qd_patch *patch, const float *x, void *codes)
{
    enum { MODELOPT = QD_SIGN_UNLESS_ABOVE_ZERO | QD_TIES_TOWARD_ZERO };
    plan.codes = element;
    plan.rounding = QD_ROUND_TO_FORMAT;
    plan.after = NULL;
    const bool is_e2m1 = element == QD_F4_E2M1, divides = plan.divide_by_factor;
    if (patch->length == QD_HALF_ROW) {
        if (is_e2m1 && divides && plan.quirks == QD_SIGN_IF_BELOW_ZERO)
            return quantize_short_rows(plan, QD_HALF_ROW, true, QD_SIGN_IF_BELOW_ZERO, patch, x, codes);
        if (is_e2m1 && !divides && plan.quirks == 0)
            return quantize_short_rows(plan, QD_HALF_ROW, false, 0, patch, x, codes);
        return FOR_JOINED(quantize_loop, QD_HALF_ROW, true, &plan, patch, x, codes);
    }
    if (patch->length == BLOCK && !patch->strided && !divides) {
        if (plan.quirks == 0)
            return quantize_short_rows(plan, BLOCK, false, 0, patch, x, codes);
        if (is_e2m1 && plan.quirks == QD_SIGN_IF_BELOW_ZERO)
            return quantize_short_rows(plan, BLOCK, false, QD_SIGN_IF_BELOW_ZERO, patch, x, codes);
        if (is_e2m1 && plan.quirks == MODELOPT)
            return quantize_short_rows(plan, BLOCK, false, MODELOPT, patch, x, codes);
    }
    if (plan.quirks != 0)
        return FOR_PATCH(quantize_loop, true, &plan, patch, x, codes);
    plan.quirks = 0;
    return FOR_PATCH(quantize_loop, true, &plan, patch, x, codes);
}

static bool quantize_plainly(const qd_plan *plan, const qd_patch *patch, const float *x, void *codes)
{
    if (plan->codes == QD_F8_E4M3 && !plan->after)
        return quantize_to_floats(*plan, QD_F8_E4M3, patch, x, codes);
    if (plan->codes == QD_F4_E2M1 && !plan->after)
        return quantize_to_floats(*plan, QD_F4_E2M1, patch, x, codes);
    if (has_half_rows(patch))
        return FOR_JOINED(quantize_loop, QD_HALF_ROW, true, plan, patch, x, codes);
    if (plan->codes != QD_I8 && plan->codes != QD_U8)
        return FOR_PATCH(quantize_loop, true, plan, patch, x, codes);
    if (plan->divide_by_factor)
        return quantize_to_bytes(*plan, true, patch, x, codes);
    return quantize_to_bytes(*plan, false, patch, x, codes);
}

static bool quantize(const qd_plan *plan, const qd_patch *patch, const float *x, void *codes)
{
    if (patch->length < BLOCK && !has_half_rows(patch))
        return qd_scalar_quantize(plan, patch, x, codes);
    if (is_plain(plan) && quantize_plainly(plan, patch, x, codes))
        return true;
    if (has_half_rows(patch))
        return FOR_JOINED(quantize_loop, QD_HALF_ROW, false, plan, patch, x, codes);
    return FOR_PATCH(quantize_loop, false, plan, patch, x, codes);
}

INLINE void store_values(const qd_plan *plan, float *out, const floats v[VECTORS])
{
    if (plan->bypass_cache && (uintptr_t)out % CACHE_LINE == 0) {
        EACH (i)
            stream(out + i * LANES, v[i]);
    } else {
        store_block(out, v);
    }
}

INLINE bool dequantize_loop(place here, const qd_plan plan, const qd_patch patch, qd_element element, const void *codes,
                            float *y)
{
    ints alarm = {0};
    EACH_BLOCK (here, patch) {
        floats v[VECTORS];
        load_elements(element, codes, here.at, v);
        to_values(&plan, here, v);
        watch(&alarm, v);
        store_values(&plan, y + here.at, v);
    }
    if (plan.bypass_cache)
        end_streaming();
    return is_silent(alarm);
}

static bool dequantize(const qd_plan *plan, const qd_patch *patch, const void *codes, float *y)
{
    if (has_half_rows(patch) && has_vector_load(plan->codes))
        return FOR_JOINED(dequantize_loop, QD_HALF_ROW, false, plan, patch, plan->codes, codes, y);
    if (patch->length < BLOCK || !has_vector_load(plan->codes))
        return qd_scalar_dequantize(plan, patch, codes, y);
    if (!plan->base && plan->codes == QD_I8)
        return FOR_PATCH(dequantize_loop, true, plan, patch, QD_I8, codes, y);
    if (!plan->base && plan->codes == QD_U8)
        return FOR_PATCH(dequantize_loop, true, plan, patch, QD_U8, codes, y);
    return FOR_PATCH(dequantize_loop, false, plan, patch, plan->codes, codes, y);
}

INLINE uint64_t count_clipped(const qd_plan *plan, place here, const floats u[VECTORS])
{
    uint32_t outside = 0;
    EACH (i)
        outside |= mask_bits((u[i] < plan->low) | (u[i] > plan->high)) << (i * LANES);
    return (uint64_t)__builtin_popcount(outside >> here.repeated);
}

INLINE bool fake_quantize_loop(place here, const qd_plan plan, const qd_patch patch, const float *x, float *y,
                               uint64_t *clipped)
{
    const qd_small_float format = qd_small_float_of(plan.codes);
    ints alarm = {0};
    EACH_BLOCK (here, patch) {
        floats v[VECTORS];
        load_input(&plan, here, x + here.at, true, v);
        watch(&alarm, v);
        to_unclamped_codes(&plan, here, v);
        if (clipped)
            *clipped += count_clipped(&plan, here, v);
        to_codes(&plan, format, v);
        to_values(&plan, here, v);
        watch(&alarm, v);
        store_values(&plan, y + here.at, v);
    }
    if (plan.bypass_cache)
        end_streaming();
    return is_silent(alarm);
}

/* The copies of the fake quantizing loop for the commonest case: integer codes with no zero point. */
INLINE bool fake_quantize_symmetric(qd_plan plan, bool divide, const qd_patch *patch, const float *x, float *y)
{
    plan.divide_by_factor = divide;
    plan.rounding = QD_ROUND_EVEN;
    plan.zero = NULL;
    plan.divide_by_step = false;
    return FOR_PATCH(fake_quantize_loop, true, &plan, patch, x, y, NULL);
}

static bool fake_quantize(const qd_plan *plan, const qd_patch *patch, const float *x, float *y, uint64_t *clipped)
{
    if (has_half_rows(patch))
        return FOR_JOINED(fake_quantize_loop, QD_HALF_ROW, false, plan, patch, x, y, clipped);
    if (patch->length < BLOCK)
        return qd_scalar_fake_quantize(plan, patch, x, y, clipped);
    if (!is_plain(plan) || clipped)
        return FOR_PATCH(fake_quantize_loop, false, plan, patch, x, y, clipped);
    if (plan->rounding != QD_ROUND_EVEN || plan->zero || plan->divide_by_step)
        return FOR_PATCH(fake_quantize_loop, true, plan, patch, x, y, NULL);
    if (plan->divide_by_factor)
        return fake_quantize_symmetric(*plan, true, patch, x, y);
    return fake_quantize_symmetric(*plan, false, patch, x, y);
}

INLINE void store_learnable_terms(const qd_plan *plan, place here, const qd_gradient_arrays *arrays,
                                  const floats u[VECTORS], const ints passes[VECTORS])
{
    floats steps[VECTORS], error[VECTORS];
    EACH (i)
        steps[i] = u[i];
    to_codes(plan, qd_small_float_of(plan->codes), steps);
    EACH (i)
        error[i] = steps[i];
    subtract(plan->zero, here, steps);
    to_values(plan, here, error);
    EACH (i)
        error[i] -= load(arrays->x + here.at + i * LANES);
    scale_by(plan->factor, plan->divide_by_factor, here, error);
    EACH (i) {
        const size_t at = here.at + i * LANES;
        const floats g = load(arrays->g + at);
        store(arrays->first + at, g * choose(passes[i], error[i], steps[i]));
        store(arrays->second + at, keep(~passes[i], g * -parameter(plan->step, here, i)));
    }
}

INLINE void store_outside_terms(const qd_plan *plan, place here, const qd_gradient_arrays *arrays)
{
    EACH (i) {
        const size_t at = here.at + i * LANES;
        const floats x = load(arrays->x + at), g = load(arrays->g + at);
        store(arrays->first + at, keep(x < parameter(plan->pass_low, here, i), g));
        store(arrays->second + at, keep(x > parameter(plan->pass_high, here, i), g));
    }
}

INLINE bool gradient_loop(place here, const qd_plan plan, const qd_patch patch, const qd_gradient_arrays arrays)
{
    const ints kept_when_stopped = (ints){0} + (plan.signed_zeros ? ~QD_F32_MAGNITUDE : 0);
    ints alarm = {0};
    EACH_BLOCK (here, patch) {
        floats v[VECTORS];
        ints passes[VECTORS];
        load_block(arrays.x + here.at, v);
        watch(&alarm, v);
        if (plan.pass_low) {
            EACH (i)
                passes[i] = (parameter(plan.pass_low, here, i) <= v[i]) & (v[i] <= parameter(plan.pass_high, here, i));
            if (arrays.sums == QD_SUM_OUTSIDE)
                store_outside_terms(&plan, here, &arrays);
        } else {
            to_unclamped_codes(&plan, here, v);
            EACH (i)
                passes[i] = (plan.low <= v[i]) & (v[i] <= plan.high);
            if (arrays.sums == QD_SUM_LEARNABLE)
                store_learnable_terms(&plan, here, &arrays, v, passes);
        }
        load_block(arrays.g + here.at, v);
        watch(&alarm, v);
        EACH (i)
            v[i] = keep(passes[i] | kept_when_stopped, v[i]);
        store_block(arrays.output + here.at, v);
    }
    return is_silent(alarm);
}

static bool gradient(const qd_plan *plan, const qd_patch *patch, const qd_gradient_arrays *arrays)
{
    if (has_half_rows(patch))
        return FOR_JOINED(gradient_loop, QD_HALF_ROW, false, plan, patch, *arrays);
    if (patch->length < BLOCK)
        return qd_scalar_gradient(plan, patch, arrays);
    return FOR_PATCH(gradient_loop, false, plan, patch, *arrays);
}

#endif
