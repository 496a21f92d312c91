/* A large tensor has millions of blocks, so the loops here have no early returns, which lets the compiler vectorize
 * them. */
#include "core/schemes/block_scales.h"

#include <float.h>
#include <math.h>

#include "core/kernels/kernels.h"

#define E2M1_LARGEST 6.0F
#define E4M3_LARGEST 448.0F
#define LEAST_MX_SCALE 0x1p-127F

static inline float at_most(float value, float most)
{
    return value < most ? value : most;
}

static inline float at_least(float value, float least)
{
    return value > least ? value : least;
}

static inline float round_to_element(qd_element element, float magnitude)
{
    if (element == QD_BF16)
        return qd_float_from_bits((uint32_t)qd_bfloat16_bits(magnitude) << 16);
    if (element != QD_F16)
        return magnitude;
    const float rounded = qd_round_magnitude(QD_FLOAT16_FORMAT, at_most(magnitude, 0x1p16F));
    return rounded > QD_FLOAT16_FORMAT.largest ? INFINITY : rounded;
}

float qd_round_to_element(qd_element element, float magnitude)
{
    return round_to_element(element, magnitude);
}

float qd_epsilon_of(qd_element element)
{
    return element == QD_BF16 ? 0x1p-7F : element == QD_F16 ? 0x1p-10F : FLT_EPSILON;
}

static inline float round_to_e4m3(float magnitude)
{
    return qd_round_magnitude(qd_small_float_of(QD_F8_E4M3), at_most(magnitude, E4M3_LARGEST));
}

/* compressed-tensors divides a block's scale by the global scale, and the other two multiply. */
static bool divides_by_global_scale(const qd_quant_format *format)
{
    return format->scheme.convention == QD_COMPRESSED_TENSORS;
}

float qd_global_scale_for(const qd_quant_format *format, float amax)
{
    const float range = E2M1_LARGEST * E4M3_LARGEST;
    const qd_element type = format->scale_element;
    /* PyTorch divides a constant by a tensor by multiplying it with the tensor's reciprocal. */
    const float scale = divides_by_global_scale(format)
                            ? round_to_element(type, round_to_element(type, 1 / fabsf(amax)) * range)
                            : amax / range;
    return isfinite(scale) && scale > 0 ? scale : 1;
}

static void derive_nvfp4(const qd_quant_format *format, size_t groups, float *values)
{
    const float global = format->blocks.global_scale;
    const qd_element type = format->scale_element;
    if (format->scheme.convention == QD_COMPRESSED_TENSORS) {
        for (size_t i = 0; i < groups; i++) {
            const float scale = round_to_e4m3(global * round_to_element(type, values[i] / E2M1_LARGEST));
            values[i] = scale == 0 ? 0.125F : scale;
        }
    } else if (format->scheme.convention == QD_MODELOPT) {
        for (size_t i = 0; i < groups; i++) {
            const float quotient = values[i] / (E2M1_LARGEST * global);
            values[i] = round_to_e4m3(at_least(quotient == 0 ? 1 : quotient, 0x1p-9F));
        }
    } else {
        for (size_t i = 0; i < groups; i++)
            values[i] = round_to_e4m3(at_least(values[i] / E2M1_LARGEST / global, 0x1p-6F));
    }
}

/* The largest power of two that is not above a magnitude, or 0 for a subnormal one. */
static inline float power_below(uint32_t bits)
{
    return qd_float_from_bits(bits & QD_F32_EXPONENT);
}

/* 2^ceil(log2(value)), where the logarithm is rounded to float32 first, so that a value just above a power of two stays
 * at that power. That close to it, log2(1 + d) is d / ln 2. The value is doubled to make 2^-127 a normal number. */
static inline float power_by_ceil_log2(float value)
{
    const uint32_t bits = qd_float_bits(2 * value);
    const float exponent = (float)((int32_t)(bits >> QD_F32_MANTISSA_BITS) - QD_F32_BIAS - 1);
    const float fraction = (float)(int32_t)(bits & ~(uint32_t)QD_F32_EXPONENT) * 0x1p-23F;
    return power_below(bits) * (exponent + fraction * (float)M_LOG2E > exponent ? 1 : 0.5F);
}

static void derive_mx(const qd_quant_format *format, size_t groups, float *values)
{
    const qd_convention convention = format->scheme.convention;
    const float largest = qd_scheme_codes(&format->scheme).high;
    if (convention == QD_MODELOPT || format->blocks.scaling_mode == QD_SCALING_RCEIL) {
        for (size_t i = 0; i < groups; i++)
            values[i] = at_least(power_by_ceil_log2(values[i] / largest), LEAST_MX_SCALE);
        return;
    }
    /* compressed-tensors adds a quarter to the mantissa, so that one of 1.75 or more carries into the exponent. */
    const uint32_t added = convention == QD_COMPRESSED_TENSORS ? 1U << (QD_F32_MANTISSA_BITS - 2) : 0;
    const float per_code = 1 / power_below(qd_float_bits(largest));
    for (size_t i = 0; i < groups; i++)
        values[i] = at_least(power_below(qd_float_bits(values[i]) + added) * per_code, LEAST_MX_SCALE);
}

static void derive_float8(const qd_quant_format *format, size_t groups, float *values)
{
    const qd_convention convention = format->scheme.convention;
    const qd_element type = format->scale_element;
    const float for_zero = convention == QD_COMPRESSED_TENSORS ? qd_epsilon_of(type) : 1;
    for (size_t i = 0; i < groups; i++) {
        const float scale = round_to_element(type, values[i] / E4M3_LARGEST);
        values[i] = scale == 0 ? for_zero : scale;
    }
}

qd_status qd_block_scales_from_amax(const qd_quant_format *format, size_t groups, float *values, qd_error *err)
{
    const qd_dtype dtype = format->scheme.dtype;
    if (qd_dtype_has_global_scale(dtype)) {
        derive_nvfp4(format, groups, values);
        return QD_OK;
    }
    (qd_dtype_is_mx(dtype) ? derive_mx : derive_float8)(format, groups, values);
    int overflows = 0;
    for (size_t i = 0; i < groups; i++)
        overflows |= values[i] > FLT_MAX;
    if (!overflows)
        return QD_OK;
    return qd_fail(err, QD_NOT_FINITE, "scale", "%s",
                   qd_dtype_is_mx(dtype)
                       ? "compressed_tensors gives an infinite one to a block that reaches 1.75 * 2^127; "
                         "scale the tensor down, or choose another convention"
                       : "it overflows float16; scale the range down, or use float32");
}

void qd_block_steps(const qd_quant_format *format, size_t groups, const float *scale, float *steps)
{
    const float global = qd_dtype_has_global_scale(format->scheme.dtype) ? format->blocks.global_scale : 1;
    if (divides_by_global_scale(format)) {
        for (size_t i = 0; i < groups; i++)
            steps[i] = scale[i] / global;
    } else {
        for (size_t i = 0; i < groups; i++)
            steps[i] = scale[i] * global;
    }
}

static unsigned quirks_of(const qd_quant_format *format)
{
    const qd_scheme *scheme = &format->scheme;
    const bool is_e2m1 = scheme->dtype.bits == 4;
    if (scheme->convention == QD_TORCHAO)
        return 0;
    if (scheme->convention == QD_MODELOPT && scheme->dtype.kind == QD_DTYPE_MXFP4)
        return QD_SIGN_UNLESS_ABOVE_ZERO | QD_TIES_TOWARD_ZERO;
    const unsigned sign = is_e2m1 ? QD_SIGN_IF_BELOW_ZERO : 0;
    /* compressed-tensors divides in the input's type, unless a float32 global scale has widened the quotient. Dividing
     * by a power of two rounds only where it underflows, which can change the sign of a 4-bit zero and nothing else. */
    const bool divides_in_type = scheme->convention == QD_COMPRESSED_TENSORS &&
                                 (scheme->dtype.kind == QD_DTYPE_FLOAT8_E4M3FN || scheme->dtype.kind == QD_DTYPE_MXFP4);
    if (!divides_in_type || format->scale_element == QD_F32)
        return sign;
    return sign | (format->scale_element == QD_BF16 ? QD_THROUGH_BFLOAT16 : QD_THROUGH_FLOAT16);
}

qd_status qd_block_plan(qd_arena *arena, const qd_quant_format *format, size_t groups, const float *scale, qd_plan *out,
                        qd_error *err)
{
    const qd_dtype dtype = format->scheme.dtype;
    *out = qd_scheme_codes(&format->scheme);
    out->quirks = quirks_of(format);
    out->factor = out->step = scale;
    out->divide_by_factor = true;
    if (qd_dtype_has_global_scale(dtype)) {
        float *steps = QD_TRY_NEW(qd_arena_alloc(arena, groups, sizeof *steps, err));
        qd_block_steps(format, groups, scale, steps);
        out->factor = out->step = steps;
    }
    if (format->scheme.convention != QD_TORCHAO || !qd_dtype_is_block_scaled(dtype))
        return QD_OK;

    float *factor = QD_TRY_NEW(qd_arena_alloc(arena, groups, sizeof *factor, err));
    out->factor = factor;
    if (qd_dtype_has_global_scale(dtype)) {
        const float reciprocal = 1 / format->blocks.global_scale;
        for (size_t i = 0; i < groups; i++)
            factor[i] = reciprocal / scale[i];
        out->divide_by_factor = false;
        return QD_OK;
    }
    /* torchao never divides by the least scale, which is subnormal. */
    const float instead = format->blocks.scaling_mode == QD_SCALING_RCEIL ? 1 : FLT_MIN;
    for (size_t i = 0; i < groups; i++)
        factor[i] = scale[i] < FLT_MIN ? instead : scale[i];
    return QD_OK;
}

float qd_block_scale_near(const qd_quant_format *format, float step)
{
    if (qd_dtype_is_mx(format->scheme.dtype))
        return at_least(at_most(power_below(qd_float_bits(step * (float)M_SQRT2)), 0x1p127F), FLT_MIN);
    const float global = format->blocks.global_scale;
    return round_to_e4m3(at_least(divides_by_global_scale(format) ? step * global : step / global, 0x1p-9F));
}

bool qd_is_block_scale(qd_dtype dtype, float scale)
{
    if (qd_dtype_is_mx(dtype))
        return scale == power_below(qd_float_bits(scale)) || scale == LEAST_MX_SCALE;
    return scale == round_to_e4m3(scale);
}

void qd_encode_block_scales(const qd_kernels *kernels, qd_dtype dtype, size_t n, const float *scale, uint8_t *bytes)
{
    if (qd_dtype_is_mx(dtype)) {
        for (size_t i = 0; i < n; i++)
            bytes[i] = (uint8_t)(qd_float_bits(scale[i]) >> QD_F32_MANTISSA_BITS);
        return;
    }
    qd_plan plan = qd_scheme_codes(&(qd_scheme){.dtype = {QD_DTYPE_FLOAT8_E4M3FN, 8}});
    plan.factor = &(const float){1};
    const qd_patch all = qd_single_run(n);
    kernels->quantize(&plan, &all, scale, bytes);
}

void qd_decode_block_scales(const qd_kernels *kernels, qd_dtype dtype, size_t n, const uint8_t *bytes, float *scale)
{
    if (!qd_dtype_is_mx(dtype)) {
        kernels->widen(QD_F8_E4M3, n, bytes, scale);
        return;
    }
    for (size_t i = 0; i < n; i++)
        scale[i] = at_least(qd_float_from_bits((uint32_t)bytes[i] << QD_F32_MANTISSA_BITS), LEAST_MX_SCALE);
}
