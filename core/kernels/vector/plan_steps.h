/* The steps of the formulas of core/plan.h, applied to BLOCK elements at a time, and the walk over a patch's blocks.
 *
 * The compiler makes several copies of each loop, with some choices fixed as constants. One choice is whether the patch
 * is strided, or has rows so short that they are joined. Another is whether the plan is plain, which means that it has
 * none of the rarer steps that is_plain lists, so that the common plans do not pay for those. Only TensorFlow, OneFlow
 * and PyTorch's learnable gradient use them. */
#ifndef QD_CORE_KERNELS_VECTOR_PLAN_STEPS_H
#define QD_CORE_KERNELS_VECTOR_PLAN_STEPS_H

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

/* Rounds a magnitude to `format`, and gives its code in the low byte of each lane.
 *
 * As with `rounder`, the magnitude is added to a large power of two, so that the low bits of the sum count the
 * format's spacings. The format's exponent field is put in the low bits of that large number beforehand, so the
 * sum's low byte is the finished code. The number put there is even, so ties still round to even. */
INLINE ints encode_magnitude(qd_small_float format, floats magnitude)
{
    const int shift = QD_F32_MANTISSA_BITS - format.mantissa_bits;
    const int offset = (shift << QD_F32_MANTISSA_BITS) - ((QD_F32_BIAS + 1 - format.bias) << format.mantissa_bits);
    const uints power = (uints)power_in(format, magnitude);
    return (ints)(magnitude + (floats)(power + (power >> shift) + (uint32_t)offset));
}

/* The same for E2M1, in fewer steps. Its codes 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6, so the code of m is the
 * least of 2m, m + 2 and m / 2 + 4. Adding 2^23 rounds each of those to an integer, in the sum's low bits. */
INLINE ints encode_e2m1_magnitude(floats m)
{
    const floats large = broadcast(0x1p23F);
    return (ints)lesser(lesser(multiply_add(m, broadcast(2), large), m + (large + 2)),
                        multiply_add(m, broadcast(0.5F), large + 4));
}

/* Clamps a block of values, rounds them to a small float, and stores their codes. */
INLINE void store_small_floats(const qd_plan *plan, qd_element element, floats v[VECTORS], uint8_t *out)
{
    const qd_small_float format = qd_small_float_of(element);
    floats magnitudes[VECTORS];
    ints codes[VECTORS];
    split_floats(plan, v, magnitudes);
    EACH (i)
        codes[i] =
            element == QD_F4_E2M1 ? encode_e2m1_magnitude(magnitudes[i]) : encode_magnitude(format, magnitudes[i]);
    store_signed_bytes(out, codes, v, format.bits - 1);
}

/* Each small float gets a case of its own, so that its widths are constants in the compiled loop. */
#define STORE_SMALL_FLOAT(element, ...)                                                                                \
    case element:                                                                                                      \
        store_small_floats(plan, element, v, (uint8_t *)out + here.at);                                                \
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

#endif
