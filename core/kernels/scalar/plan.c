/* The formulas of core/plan.h, one element at a time: the definition that vector kernels are held to. */
#include "core/kernels/scalar/scalar.h"

#include <math.h>

static inline float clamp(float value, float low, float high)
{
    value = value > high ? high : value;
    return value < low ? low : value;
}

static inline float apply_factor(const qd_plan *plan, size_t group, float value)
{
    return plan->divide_by_factor ? value / plan->factor[group] : value * plan->factor[group];
}

/* The formulas' u: the code that `x` rounds to, before it is clamped to the dtype's range. */
static inline float unclamped_code(const qd_plan *plan, size_t group, float x)
{
    if (plan->input_low)
        x = clamp(x, plan->input_low[group], plan->input_high[group]);
    if (plan->origin)
        x -= plan->origin[group];
    float v = apply_factor(plan, group, x);
    if (plan->before)
        v += plan->before[group];

    if (plan->rounding == QD_ROUND_EVEN)
        v = rintf(v);
    else if (plan->rounding == QD_ROUND_AWAY)
        v = roundf(v);
    else if (plan->rounding == QD_ROUND_HALF_UP)
        v = floorf(v + 0.5F);
    return plan->after ? v + plan->after[group] : v;
}

/* The exponent that `value` has in `format`. Subnormal values all count as having the lowest normal exponent. */
static inline int exponent_in(qd_small_float format, float value)
{
    const int exponent = (int)((qd_float_bits(value) & QD_F32_EXPONENT) >> QD_F32_MANTISSA_BITS) - QD_F32_BIAS;
    return exponent > 1 - format.bias ? exponent : 1 - format.bias;
}

static inline float with_quirks(unsigned quirks, float v)
{
    if (quirks & QD_THROUGH_BFLOAT16)
        v = copysignf(qd_round_magnitude(QD_BFLOAT16_FORMAT, fabsf(v)), v);
    if (quirks & QD_THROUGH_FLOAT16)
        v = copysignf(qd_round_magnitude(QD_FLOAT16_FORMAT, fabsf(v)), v);
    if (quirks & QD_SIGN_IF_BELOW_ZERO && v == 0)
        v = 0.0F;
    if (quirks & QD_SIGN_UNLESS_ABOVE_ZERO && v == 0)
        v = -0.0F;
    return v;
}

/* The formulas' q: the final code. For a float dtype, it is the nearest value that the dtype has. */
static inline float code_of(const qd_plan *plan, float u)
{
    const float q = with_quirks(plan->quirks, clamp(u, plan->low, plan->high));
    if (plan->rounding != QD_ROUND_TO_FORMAT)
        return q;
    const qd_small_float format = qd_small_float_of(plan->codes);
    const float spacing = qd_power_of_two(exponent_in(format, q) - format.mantissa_bits);
    const float steps = q / spacing;
    const bool is_tie = plan->quirks & QD_TIES_TOWARD_ZERO && fabsf(steps - truncf(steps)) == 0.5F;
    return (is_tie ? truncf(steps) : rintf(steps)) * spacing;
}

/* The formulas' y: the real number that the code `q` stands for. */
static inline float value_of(const qd_plan *plan, size_t group, float q)
{
    if (plan->zero)
        q -= plan->zero[group];
    const float y = plan->divide_by_step ? q / plan->step[group] : q * plan->step[group];
    return plan->base ? y + plan->base[group] : y;
}

static inline uint8_t encode(qd_small_float format, float q)
{
    const int exponent = exponent_in(format, q);
    /* `steps` counts the format's spacings in |q|, which for a normal value includes its implicit leading 1. That 1
     * lands in the exponent field, so the exponent is stored one lower. */
    const int steps = (int)(fabsf(q) * qd_power_of_two(format.mantissa_bits - exponent));
    const int magnitude = ((exponent + format.bias - 1) << format.mantissa_bits) + steps;
    const int sign_bit = (1 << format.bits) / 2;
    return (uint8_t)(signbit(q) ? magnitude | sign_bit : magnitude);
}

static inline void store_code(qd_element element, void *codes, size_t at, float q)
{
    if (element == QD_I8 || element == QD_U8)
        ((uint8_t *)codes)[at] = (uint8_t)(int32_t)q;
    else if (element == QD_I16 || element == QD_U16)
        ((uint16_t *)codes)[at] = (uint16_t)(int32_t)q;
    else if (element == QD_I32)
        ((int32_t *)codes)[at] = q >= 0x1p31F ? INT32_MAX : (int32_t)q;
    else
        ((uint8_t *)codes)[at] = encode(qd_small_float_of(element), q);
}

bool qd_scalar_quantize(const qd_plan *plan, const qd_patch *patch, const float *x, void *codes)
{
    for (size_t row = 0, at = 0; row < patch->rows; row++) {
        for (size_t column = 0; column < patch->length; column++, at++) {
            const float u = unclamped_code(plan, qd_patch_group(patch, row, column), x[at]);
            if (!isfinite(x[at]) || isnan(u))
                return false;
            store_code(plan->codes, codes, at, code_of(plan, u));
        }
    }
    return true;
}

bool qd_scalar_dequantize(const qd_plan *plan, const qd_patch *patch, const void *codes, float *y)
{
    qd_scalar_widen(plan->codes, qd_patch_count(patch), codes, y);
    for (size_t row = 0, at = 0; row < patch->rows; row++) {
        for (size_t column = 0; column < patch->length; column++, at++) {
            y[at] = value_of(plan, qd_patch_group(patch, row, column), y[at]);
            if (!isfinite(y[at]))
                return false;
        }
    }
    return true;
}

bool qd_scalar_fake_quantize(const qd_plan *plan, const qd_patch *patch, const float *x, float *y, uint64_t *clipped)
{
    for (size_t row = 0, at = 0; row < patch->rows; row++) {
        for (size_t column = 0; column < patch->length; column++, at++) {
            const size_t group = qd_patch_group(patch, row, column);
            const float u = unclamped_code(plan, group, x[at]);
            y[at] = value_of(plan, group, code_of(plan, u));
            if (!isfinite(x[at]) || !isfinite(y[at]))
                return false;
            if (clipped)
                *clipped += u < plan->low || u > plan->high;
        }
    }
    return true;
}

/* The square of the distance from `x`, once it is scaled, to its code. */
static inline float squared_error(const qd_plan *plan, size_t group, float x)
{
    const float low = plan->low - plan->after[group], high = plan->high - plan->after[group];
    const float v = x * plan->factor[group];
    const float error = v - (plan->rounding == QD_ROUND_TO_FORMAT ? code_of(plan, v) : clamp(rintf(v), low, high));
    return error * error;
}

void qd_scalar_weighted_errors(const qd_plan *plan, size_t rows, const float *x, const float *importance, float *errors)
{
    for (size_t group = 0; group < QD_SHORT_ROW; group++) {
        errors[group] = 0;
        for (size_t row = 0; row < rows; row++)
            errors[group] += importance[row] * squared_error(plan, group, x[row * QD_SHORT_ROW + group]);
    }
}

/* The order of the sums is one that vectors of any width can follow. */
void qd_scalar_row_errors(const qd_plan *plan, size_t count, const uint32_t *rows, size_t length, const float *x,
                          float *errors)
{
    for (size_t i = 0; i < count; i++) {
        const float *row = x + rows[i] * length;
        float sums[QD_HALF_ROW] = {0};
        for (const float *block = row; block < row + length; block += QD_SHORT_ROW)
            for (size_t lane = 0; lane < QD_HALF_ROW; lane++)
                sums[lane] +=
                    squared_error(plan, rows[i], block[lane]) + squared_error(plan, rows[i], block[QD_HALF_ROW + lane]);
        for (size_t half = QD_HALF_ROW / 2; half > 0; half /= 2)
            for (size_t lane = 0; lane < half; lane++)
                sums[lane] += sums[half + lane];
        errors[i] = sums[0];
    }
}

static inline void gradient_at(const qd_plan *plan, size_t group, const qd_gradient_arrays *arrays, size_t at)
{
    const float x = arrays->x[at], g = arrays->g[at];
    const float u = plan->pass_low ? 0 : unclamped_code(plan, group, x);
    const bool passes =
        plan->pass_low ? plan->pass_low[group] <= x && x <= plan->pass_high[group] : plan->low <= u && u <= plan->high;
    const float stopped = plan->signed_zeros ? g * 0.0F : 0.0F;
    arrays->output[at] = passes ? g : stopped;

    if (arrays->sums == QD_SUM_LEARNABLE) {
        const float q = code_of(plan, u);
        const float steps = plan->zero ? q - plan->zero[group] : q;
        arrays->first[at] = g * (passes ? apply_factor(plan, group, value_of(plan, group, q) - x) : steps);
        arrays->second[at] = passes ? 0 : g * -plan->step[group];
    } else if (arrays->sums == QD_SUM_OUTSIDE && plan->pass_low) {
        arrays->first[at] = x < plan->pass_low[group] ? g : 0;
        arrays->second[at] = x > plan->pass_high[group] ? g : 0;
    }
}

bool qd_scalar_gradient(const qd_plan *plan, const qd_patch *patch, const qd_gradient_arrays *arrays)
{
    for (size_t row = 0, at = 0; row < patch->rows; row++) {
        for (size_t column = 0; column < patch->length; column++, at++) {
            if (!isfinite(arrays->x[at]) || !isfinite(arrays->g[at]))
                return false;
            gradient_at(plan, qd_patch_group(patch, row, column), arrays, at);
        }
    }
    return true;
}
