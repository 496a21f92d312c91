/* How compressed-tensors, Model Optimizer and torchao each turn a group's largest magnitude into its scale. Every
 * operation rounds as it does in docs/block-formats.md.
 *
 * A large tensor has millions of blocks. The loops are plain C without early returns, and each table compiles them with
 * its own instructions, so the compiler makes the vector versions from this one definition. */
#ifndef QD_CORE_KERNELS_BLOCK_RULES_H
#define QD_CORE_KERNELS_BLOCK_RULES_H

#include <float.h>
#include <math.h>

#include "core/small_floats.h"
#include "quantd/blocks.h"

typedef struct qd_block_rule {
    qd_dtype_kind dtype; /* A block-scaled one, or QD_DTYPE_FLOAT8_E4M3FN. */
    qd_convention convention;
    qd_scaling_mode scaling_mode;
    qd_element type; /* What the library computes in. */
    float global_scale;
} qd_block_rule;

#define QD_E2M1_LARGEST 6.0F
#define QD_E4M3_LARGEST 448.0F
#define QD_LEAST_MX_SCALE 0x1p-127F

static inline float qd_at_most(float value, float most)
{
    return value < most ? value : most;
}

static inline float qd_at_least(float value, float least)
{
    return value > least ? value : least;
}

/* The value of `element` (QD_F32, QD_F16 or QD_BF16) that is nearest to a magnitude. It may be 0 or infinite. */
static inline float qd_round_to_element(qd_element element, float magnitude)
{
    if (element == QD_BF16)
        return qd_float_from_bits((uint32_t)qd_bfloat16_bits(magnitude) << 16);
    if (element != QD_F16)
        return magnitude;
    const float rounded = qd_round_magnitude(QD_FLOAT16_FORMAT, qd_at_most(magnitude, 0x1p16F));
    return rounded > QD_FLOAT16_FORMAT.largest ? INFINITY : rounded;
}

/* The gap between 1 and the next value of `element`, which compressed-tensors uses in place of a scale of 0. */
static inline float qd_epsilon_of(qd_element element)
{
    return element == QD_BF16 ? 0x1p-7F : element == QD_F16 ? 0x1p-10F : FLT_EPSILON;
}

static inline float qd_round_to_e4m3(float magnitude)
{
    return qd_round_magnitude(qd_small_float_of(QD_F8_E4M3), qd_at_most(magnitude, QD_E4M3_LARGEST));
}

static inline void qd_derive_nvfp4(qd_block_rule rule, size_t groups, float *values)
{
    const float global = rule.global_scale;
    const qd_element type = rule.type;
    if (rule.convention == QD_COMPRESSED_TENSORS) {
        for (size_t i = 0; i < groups; i++) {
            const float scale = qd_round_to_e4m3(global * qd_round_to_element(type, values[i] / QD_E2M1_LARGEST));
            values[i] = scale == 0 ? 0.125F : scale;
        }
    } else if (rule.convention == QD_MODELOPT) {
        for (size_t i = 0; i < groups; i++) {
            const float quotient = values[i] / (QD_E2M1_LARGEST * global);
            values[i] = qd_round_to_e4m3(qd_at_least(quotient == 0 ? 1 : quotient, 0x1p-9F));
        }
    } else {
        for (size_t i = 0; i < groups; i++)
            values[i] = qd_round_to_e4m3(qd_at_least(values[i] / QD_E2M1_LARGEST / global, 0x1p-6F));
    }
}

/* The largest power of two that is not above a magnitude, or 0 for a subnormal one. */
static inline float qd_power_below(uint32_t bits)
{
    return qd_float_from_bits(bits & QD_F32_EXPONENT);
}

/* 2^ceil(log2(value)), where the logarithm is rounded to float32 first, so that a value just above a power of two stays
 * at that power. That close to it, log2(1 + d) is d / ln 2. The value is doubled to make 2^-127 a normal number. */
static inline float qd_power_by_ceil_log2(float value)
{
    const uint32_t bits = qd_float_bits(2 * value);
    const float exponent = (float)((int32_t)(bits >> QD_F32_MANTISSA_BITS) - QD_F32_BIAS - 1);
    const float fraction = (float)(int32_t)(bits & ~(uint32_t)QD_F32_EXPONENT) * 0x1p-23F;
    return qd_power_below(bits) * (exponent + fraction * (float)M_LOG2E > exponent ? 1 : 0.5F);
}

static inline void qd_derive_mx(qd_block_rule rule, size_t groups, float *values)
{
    const qd_convention convention = rule.convention;
    const float largest = rule.dtype == QD_DTYPE_MXFP4 ? QD_E2M1_LARGEST : QD_E4M3_LARGEST;
    if (convention == QD_MODELOPT || rule.scaling_mode == QD_SCALING_RCEIL) {
        for (size_t i = 0; i < groups; i++)
            values[i] = qd_at_least(qd_power_by_ceil_log2(values[i] / largest), QD_LEAST_MX_SCALE);
        return;
    }
    /* compressed-tensors adds a quarter to the mantissa, so that one of 1.75 or more carries into the exponent. */
    const uint32_t added = convention == QD_COMPRESSED_TENSORS ? 1U << (QD_F32_MANTISSA_BITS - 2) : 0;
    const float per_code = 1 / qd_power_below(qd_float_bits(largest));
    for (size_t i = 0; i < groups; i++)
        values[i] = qd_at_least(qd_power_below(qd_float_bits(values[i]) + added) * per_code, QD_LEAST_MX_SCALE);
}

static inline void qd_derive_float8(qd_block_rule rule, size_t groups, float *values)
{
    const qd_convention convention = rule.convention;
    const qd_element type = rule.type;
    const float for_zero = convention == QD_COMPRESSED_TENSORS ? qd_epsilon_of(type) : 1;
    for (size_t i = 0; i < groups; i++) {
        const float scale = qd_round_to_element(type, values[i] / QD_E4M3_LARGEST);
        values[i] = scale == 0 ? for_zero : scale;
    }
}

/* These two are the members `block_scales` and `block_factors` of every table. */
static inline bool qd_block_scales_loop(qd_block_rule rule, size_t groups, float *values)
{
    if (rule.dtype == QD_DTYPE_NVFP4) {
        qd_derive_nvfp4(rule, groups, values);
        return true;
    }
    if (rule.dtype == QD_DTYPE_FLOAT8_E4M3FN)
        qd_derive_float8(rule, groups, values);
    else
        qd_derive_mx(rule, groups, values);
    int overflows = 0;
    for (size_t i = 0; i < groups; i++)
        overflows |= values[i] > FLT_MAX;
    return !overflows;
}

static inline void qd_block_factors_loop(qd_block_rule rule, size_t groups, const float *scale, float *factor)
{
    const float global = rule.global_scale;
    if (rule.dtype != QD_DTYPE_NVFP4) {
        /* torchao never divides by the least scale, which is subnormal. Multiplying by the reciprocal of a power of two
         * gives the same bits as dividing, and is faster. */
        const float least = rule.convention != QD_TORCHAO           ? QD_LEAST_MX_SCALE
                            : rule.scaling_mode == QD_SCALING_RCEIL ? 1
                                                                    : FLT_MIN;
        for (size_t i = 0; i < groups; i++)
            factor[i] = 1 / (scale[i] < FLT_MIN ? least : scale[i]);
    } else if (rule.convention == QD_COMPRESSED_TENSORS) {
        for (size_t i = 0; i < groups; i++)
            factor[i] = scale[i] / global;
    } else if (rule.convention == QD_MODELOPT) {
        for (size_t i = 0; i < groups; i++)
            factor[i] = scale[i] * global;
    } else {
        for (size_t i = 0; i < groups; i++)
            factor[i] = 1 / global / scale[i];
    }
}

#endif
