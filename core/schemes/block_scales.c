#include "core/schemes/block_scales.h"

/* compressed-tensors divides a block's scale by the global scale, and the other two multiply. */
static bool divides_by_global_scale(const qd_quant_format *format)
{
    return format->scheme.convention == QD_COMPRESSED_TENSORS;
}

float qd_global_scale_for(const qd_quant_format *format, float amax)
{
    const float range = QD_E2M1_LARGEST * QD_E4M3_LARGEST;
    const qd_element type = format->scale_element;
    /* PyTorch divides a constant by a tensor by multiplying it with the tensor's reciprocal. */
    const float scale = divides_by_global_scale(format)
                            ? qd_round_to_element(type, qd_round_to_element(type, 1 / fabsf(amax)) * range)
                            : amax / range;
    return isfinite(scale) && scale > 0 ? scale : 1;
}

qd_block_rule qd_block_rule_of(const qd_quant_format *format)
{
    return (qd_block_rule){format->scheme.dtype.kind, format->scheme.convention, format->blocks.scaling_mode,
                           format->scale_element, format->blocks.global_scale};
}

qd_status qd_block_scales_from_amax(const qd_quant_format *format, size_t groups, float *values, qd_error *err)
{
    if (qd_kernels_scalar.block_scales(qd_block_rule_of(format), groups, values))
        return QD_OK;
    return qd_fail(err, QD_NOT_FINITE, "scale", "%s",
                   qd_dtype_is_mx(format->scheme.dtype)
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

qd_plan qd_block_codes(const qd_quant_format *format)
{
    const qd_scheme *scheme = &format->scheme;
    qd_plan plan = qd_scheme_codes(scheme);
    plan.quirks = quirks_of(format);
    plan.divide_by_factor = !qd_dtype_is_mx(scheme->dtype) &&
                            !(qd_dtype_has_global_scale(scheme->dtype) && scheme->convention == QD_TORCHAO);
    return plan;
}

qd_status qd_block_plan(qd_arena *arena, const qd_quant_format *format, size_t groups, const float *scale, qd_plan *out,
                        qd_error *err)
{
    *out = qd_block_codes(format);
    out->factor = out->step = scale;
    if (!qd_dtype_is_block_scaled(format->scheme.dtype))
        return QD_OK;
    float *factor = QD_TRY_NEW(qd_arena_alloc(arena, groups, sizeof *factor, err));
    qd_kernels_scalar.block_factors(qd_block_rule_of(format), groups, scale, factor);
    out->factor = factor;
    if (out->divide_by_factor) {
        out->step = factor;
    } else if (qd_dtype_has_global_scale(format->scheme.dtype)) {
        float *steps = QD_TRY_NEW(qd_arena_alloc(arena, groups, sizeof *steps, err));
        qd_block_steps(format, groups, scale, steps);
        out->step = steps;
    }
    return QD_OK;
}

float qd_block_scale_near(const qd_quant_format *format, float step)
{
    if (qd_dtype_is_mx(format->scheme.dtype))
        return qd_at_least(qd_at_most(qd_power_below(qd_float_bits(step * (float)M_SQRT2)), 0x1p127F), FLT_MIN);
    const float global = format->blocks.global_scale;
    return qd_round_to_e4m3(qd_at_least(divides_by_global_scale(format) ? step * global : step / global, 0x1p-9F));
}

bool qd_is_block_scale(qd_dtype dtype, float scale)
{
    if (qd_dtype_is_mx(dtype))
        return scale == qd_power_below(qd_float_bits(scale)) || scale == QD_LEAST_MX_SCALE;
    return scale == qd_round_to_e4m3(scale);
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
        scale[i] = qd_at_least(qd_float_from_bits((uint32_t)bytes[i] << QD_F32_MANTISSA_BITS), QD_LEAST_MX_SCALE);
}
