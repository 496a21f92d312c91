/* The formulas of core/plan.h, applied to BLOCK elements at a time.
 *
 * The compiler makes several copies of each loop, with some choices fixed as constants. One choice is whether the patch
 * is strided, or has rows so short that they are joined. Another is whether the plan is plain, which means that it has
 * none of the rarer steps that is_plain lists, so that the common plans do not pay for those. Only TensorFlow, OneFlow
 * and PyTorch's learnable gradient use them. */
#ifndef QD_CORE_KERNELS_VECTOR_PLAN_H
#define QD_CORE_KERNELS_VECTOR_PLAN_H

#include "core/kernels/vector/elements.h"

/* The position of the block that a loop is on. The first three members are constants in each compiled copy of a loop.
 */
typedef struct place {
    bool strided;
    /* If not 0, the patch's rows have this length, QD_HALF_ROW or BLOCK, and run as one long row. */
    size_t joined;
    bool plain;
    size_t group;
    size_t at;       /* The index of the block's first element in the patch. */
    size_t repeated; /* A row's last block may overlap the one before it, by this many elements. */
} place;

/* Runs the statement after it with `here` at each block of `patch`. */
#define EACH_BLOCK(here, patch)                                                                                        \
    for (size_t row = 0; row < (patch).rows; row++)                                                                    \
        for (size_t next = 0; next < (patch).length && move_to(&(here), (patch), row, next); next += BLOCK)

INLINE bool move_to(place *here, qd_patch patch, size_t row, size_t next)
{
    const size_t column = step_start(next, BLOCK, patch.length);
    here->group = patch.group + (here->strided ? column : here->joined ? column / here->joined : row);
    here->at = row * patch.length + column;
    here->repeated = next - column;
    return true;
}

/* Calls the copy of `loop` that was compiled for this kind of patch. */
#define FOR_PATCH(loop, is_plain, plan, patch, ...)                                                                    \
    ((patch)->strided ? loop((place){.strided = true, .plain = (is_plain)}, *(plan), *(patch), __VA_ARGS__)            \
                      : loop((place){.strided = false, .plain = (is_plain)}, *(plan), *(patch), __VA_ARGS__))

INLINE bool has_half_rows(const qd_patch *patch)
{
    return patch->length == QD_HALF_ROW && !patch->strided && patch->rows > 1;
}

/* Calls the copy of `loop` that joins the rows of a patch, which have `length`. */
#define FOR_JOINED(loop, length, is_plain, plan, patch, ...)                                                           \
    loop((place){.joined = (length), .plain = (is_plain)}, *(plan),                                                    \
         (qd_patch){1, qd_patch_count(patch), (patch)->group, false}, __VA_ARGS__)

static bool is_plain(const qd_plan *plan)
{
    return !plan->input_low && !plan->origin && !plan->before && !plan->base && plan->codes != QD_I32 &&
           (plan->rounding == QD_ROUND_EVEN || plan->rounding == QD_ROUND_TO_FORMAT);
}

/* The values from one of the plan's arrays that belong to the elements in vector `i` of the block. */
INLINE floats parameter(const float *array, place here, size_t i)
{
    return here.strided ? load(array + here.group + i * LANES)
                        : broadcast(array[here.group + (here.joined ? i * LANES / here.joined : 0)]);
}

/* A loop that `writes_floats` stores as much as it loads, and is fastest with prefetch_ahead on every CPU. */
INLINE void load_input(const qd_plan *plan, place here, const float *block, bool writes_floats, floats v[VECTORS])
{
    if (plan->prefetch && !here.strided && qd_small_float_of(plan->codes).bits != 0) {
        prefetch_next_tile(block);
        prefetch_next_tile(block + BLOCK / 2);
    } else if (plan->prefetch && writes_floats) {
        prefetch_ahead(block, BLOCK * sizeof *block);
    } else if (plan->prefetch) {
        prefetch_after(block);
    }
    load_block(block, v);
}

INLINE floats clamp(floats v, floats low, floats high)
{
    return greater(low, lesser(high, v));
}

INLINE void scale_by(const float *array, bool divide, place here, floats v[VECTORS])
{
    if (divide) {
        EACH (i)
            v[i] /= parameter(array, here, i);
    } else {
        EACH (i)
            v[i] *= parameter(array, here, i);
    }
}

/* These two do nothing if `array` is NULL. */
INLINE void add(const float *array, place here, floats v[VECTORS])
{
    if (array) {
        EACH (i)
            v[i] += parameter(array, here, i);
    }
}

INLINE void subtract(const float *array, place here, floats v[VECTORS])
{
    if (array) {
        EACH (i)
            v[i] -= parameter(array, here, i);
    }
}

/* Turns inputs (x) into rounded codes that are not clamped yet (u). */
INLINE void to_unclamped_codes(const qd_plan *plan, place here, floats v[VECTORS])
{
    if (!here.plain && plan->input_low) {
        EACH (i)
            v[i] = clamp(v[i], parameter(plan->input_low, here, i), parameter(plan->input_high, here, i));
    }
    subtract(here.plain ? NULL : plan->origin, here, v);
    scale_by(plan->factor, plan->divide_by_factor, here, v);
    add(here.plain ? NULL : plan->before, here, v);

    if (plan->rounding == QD_ROUND_EVEN) {
        EACH (i)
            v[i] = round_even(v[i]);
    } else if (!here.plain && plan->rounding == QD_ROUND_AWAY) {
        /* Adding exactly 0.5 would carry 0.49999997 up to 1. Adding the float just below 0.5 reaches the next
         * integer from a tie, but not from anything less. */
        EACH (i)
            v[i] = round_toward_zero(v[i] + with_sign_of(broadcast(0x1.fffffep-2F), v[i]));
    } else if (!here.plain && plan->rounding == QD_ROUND_HALF_UP) {
        EACH (i)
            v[i] = round_down(v[i] + 0.5F);
    }
    if (here.strided && plan->after && plan->after_is_zero) {
        EACH (i)
            v[i] += broadcast(0);
    } else {
        add(plan->after, here, v);
    }
}

/* 2 to the power of the exponent that `v` has in `format`. Subnormal values count as having the lowest normal one. */
INLINE floats power_in(qd_small_float format, floats v)
{
    return greater((floats)((ints)v & QD_F32_EXPONENT), broadcast(qd_power_of_two(1 - format.bias)));
}

/* A power of two so large that float32's spacing there equals the spacing of `format` at `magnitude`. Adding it to
 * the magnitude, and subtracting it again, therefore rounds the magnitude to the format. */
INLINE floats rounder(qd_small_float format, floats magnitude)
{
    return power_in(format, magnitude) * qd_power_of_two(QD_F32_MANTISSA_BITS - format.mantissa_bits);
}

INLINE floats rounded(qd_small_float format, floats magnitude)
{
    const floats large = rounder(format, magnitude);
    return (magnitude + large) - large;
}

/* The quirks that change a magnitude. */
INLINE floats with_quirks(unsigned quirks, floats magnitude)
{
    if (quirks & QD_THROUGH_BFLOAT16)
        magnitude = rounded(QD_BFLOAT16_FORMAT, magnitude);
    if (quirks & QD_THROUGH_FLOAT16)
        magnitude = rounded(QD_FLOAT16_FORMAT, magnitude);
    return magnitude;
}

/* Clamps values for a float dtype and applies the plan's quirks. `v` is left with the signs that the codes must have,
 * and `magnitudes` gets the rest, which is yet to be rounded. */
INLINE void split_floats(const qd_plan *plan, floats v[VECTORS], floats magnitudes[VECTORS])
{
    const unsigned quirks = plan->quirks;
    EACH (i)
        magnitudes[i] = lesser(broadcast(plan->high), magnitude_of(v[i]));
    if (quirks & (QD_THROUGH_BFLOAT16 | QD_THROUGH_FLOAT16)) {
        EACH (i) {
            magnitudes[i] = with_quirks(quirks, magnitudes[i]);
            v[i] = with_sign_of(magnitudes[i], v[i]);
        }
    }
    if (quirks & QD_SIGN_IF_BELOW_ZERO) {
        EACH (i)
            v[i] += broadcast(0);
    }
    if (quirks & QD_SIGN_UNLESS_ABOVE_ZERO) {
        EACH (i)
            v[i] = -(broadcast(0) - v[i]);
    }
    /* A value halfway between two codes is a float whose last bit is 0. Each such float becomes the next smaller one,
     * so that ties round down. The step is too small to change how any other value rounds. */
    if (quirks & QD_TIES_TOWARD_ZERO) {
        EACH (i)
            magnitudes[i] = (floats)greater_ints(((ints)magnitudes[i] - 1) | 1, (ints){0});
    }
}

INLINE void clamp_codes(const qd_plan *plan, floats v[VECTORS])
{
    EACH (i)
        v[i] = clamp(v[i], broadcast(plan->low), broadcast(plan->high));
}

/* Clamps codes (u to q), and for a float dtype rounds them to its values. */
INLINE void to_codes(const qd_plan *plan, qd_small_float format, floats v[VECTORS])
{
    if (plan->rounding != QD_ROUND_TO_FORMAT) {
        clamp_codes(plan, v);
        return;
    }
    floats magnitudes[VECTORS];
    split_floats(plan, v, magnitudes);
    EACH (i)
        v[i] = with_sign_of(rounded(format, magnitudes[i]), v[i]);
}

/* Turns codes (q) into the real numbers that they stand for (y). */
INLINE void to_values(const qd_plan *plan, place here, floats v[VECTORS])
{
    subtract(plan->zero, here, v);
    scale_by(plan->step, plan->divide_by_step, here, v);
    add(here.plain ? NULL : plan->base, here, v);
}

/* Rounds a block of values to `format`, and gives their bit patterns.
 *
 * As with `rounder`, each magnitude is added to a large power of two, so that the low bits of the sum count the
 * format's spacings. The format's exponent field is put in the low bits of that large number beforehand, so the
 * sum's low byte is the finished code. The number put there is even, so ties still round to even. */
INLINE void encode(const qd_plan *plan, qd_small_float format, floats v[VECTORS], ints codes[VECTORS])
{
    floats magnitudes[VECTORS];
    split_floats(plan, v, magnitudes);
    const int shift = QD_F32_MANTISSA_BITS - format.mantissa_bits;
    const int offset = (shift << QD_F32_MANTISSA_BITS) - ((QD_F32_BIAS + 1 - format.bias) << format.mantissa_bits);
    const int sign_bit = 1 << (format.bits - 1);
    EACH (i) {
        const uints power = (uints)power_in(format, magnitudes[i]);
        const floats large = (floats)(power + (power >> shift) + (uint32_t)offset);
        codes[i] = ((ints)(magnitudes[i] + large) & 0xff) | (((ints)v[i] >> 31) & sign_bit);
    }
}

/* Each small float gets a case of its own, so that its widths are constants in the compiled loop. */
#define STORE_SMALL_FLOAT(element, ...)                                                                                \
    case element:                                                                                                      \
        encode(plan, qd_small_float_of(element), v, codes);                                                            \
        store_bytes((uint8_t *)out + here.at, codes);                                                                  \
        return;

/* Clamps codes (u to q), and stores them. */
INLINE void store_codes(const qd_plan *plan, place here, floats v[VECTORS], void *out)
{
    const qd_element element = plan->codes;
    ints codes[VECTORS];
    switch (element) {
        QD_SMALL_FLOATS(STORE_SMALL_FLOAT)
    default:
        clamp_codes(plan, v);
        EACH (i)
            codes[i] = to_ints(v[i]);
    }
    if (element == QD_I8 || element == QD_U8) {
        store_bytes((uint8_t *)out + here.at, codes);
    } else if (!here.plain && element == QD_I32) {
        const floats largest = (floats)((ints){0} + INT32_MAX);
        EACH (i)
            store((int32_t *)out + here.at + i * LANES, choose(v[i] >= 0x1p31F, largest, (floats)codes[i]));
    } else {
        store_words((uint16_t *)out + here.at, codes);
    }
}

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
