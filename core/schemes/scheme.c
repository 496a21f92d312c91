#include "core/schemes/scheme.h"

const char *const qd_convention_names[] = {[QD_ONNX] = "onnx",
                                           [QD_PYTORCH] = "pytorch",
                                           [QD_PYTORCH_QUANTIZATION] = "pytorch_quantization",
                                           [QD_COMPRESSED_TENSORS] = "compressed_tensors",
                                           [QD_MODELOPT] = "modelopt",
                                           [QD_TORCHAO] = "torchao",
                                           NULL};
const size_t qd_convention_count = QD_COUNT(qd_convention_names) - 1;

qd_scheme qd_scheme_default(qd_dtype dtype, qd_convention convention)
{
    const bool nvidia = convention == QD_PYTORCH_QUANTIZATION;
    return (qd_scheme){.dtype = dtype,
                       .convention = convention,
                       .symmetric = nvidia || dtype.kind != QD_DTYPE_UINT,
                       .is_unsigned = nvidia && dtype.kind == QD_DTYPE_UINT,
                       .narrow_range = nvidia && dtype.kind == QD_DTYPE_INT,
                       .block_size = qd_dtype_block_size(dtype)};
}

static qd_status check_block_scaled(const qd_scheme *scheme, qd_error *err)
{
    const char *name = qd_dtype_name(scheme->dtype);
    const size_t block_size = qd_dtype_block_size(scheme->dtype);
    if (!qd_is_block_convention(scheme->convention)) {
        if (block_size == 0)
            return QD_OK;
        return qd_fail(err, QD_INVALID, "convention", "%s has no %s; choose compressed_tensors, modelopt or torchao",
                       qd_convention_names[scheme->convention], name);
    }
    if (block_size == 0 && scheme->dtype.kind != QD_DTYPE_FLOAT8_E4M3FN)
        return qd_fail(err, QD_INVALID, "convention",
                       "%s is for nvfp4, mxfp4, mxfp8 and float8_e4m3fn; for %s choose onnx or pytorch",
                       qd_convention_names[scheme->convention], name);
    if (!scheme->symmetric)
        return qd_fail(err, QD_INVALID, "symmetric", "%s has no zero point; leave this out", name);
    if (block_size != 0 && scheme->block_size != block_size)
        return qd_fail(err, QD_INVALID, "block_size", "%s always has blocks of %zu; leave this out", name, block_size);
    return QD_OK;
}

qd_status qd_scheme_check(const qd_scheme *scheme, qd_error *err)
{
    const qd_dtype dtype = scheme->dtype;
    if (qd_dtype_is_integer(dtype) && !qd_dtype_exists(dtype))
        return qd_fail(err, QD_INVALID, "num_bits", "%d is out of range; choose from %d to %d", dtype.bits, QD_MIN_BITS,
                       QD_MAX_BITS);
    if (!qd_dtype_exists(dtype))
        return qd_fail(err, QD_INVALID, "dtype", "there is none of this kind with %d bits; choose one by its name",
                       dtype.bits);
    if ((unsigned)scheme->convention >= qd_convention_count)
        return qd_fail(err, QD_INVALID, "convention", "%d is not a qd_convention", (int)scheme->convention);
    if (scheme->is_unsigned && dtype.kind != QD_DTYPE_UINT)
        return qd_fail(err, QD_INVALID, "unsigned", "contradicts the dtype %s; choose a uint dtype, or leave it out",
                       qd_dtype_name(dtype));
    if (scheme->convention == QD_PYTORCH_QUANTIZATION && qd_dtype_is_float(dtype))
        return qd_fail(err, QD_INVALID, "dtype",
                       "pytorch_quantization has no %s; choose an integer dtype, or the convention onnx or pytorch",
                       qd_dtype_name(dtype));
    if (scheme->convention == QD_PYTORCH_QUANTIZATION && !scheme->symmetric)
        return qd_fail(err, QD_INVALID, "symmetric",
                       "pytorch_quantization is always symmetric; leave this out, or choose the convention onnx or "
                       "pytorch");
    if (scheme->axis_count > QD_MAX_RANK)
        return qd_fail(err, QD_INVALID, "axis", "lists %zu axes; a tensor has at most %d", scheme->axis_count,
                       QD_MAX_RANK);
    if (scheme->block_size > 0 && scheme->axis_count > 1)
        return qd_fail(err, QD_INVALID, "block_size", "blocks lie along one axis, and axis lists %zu; give one",
                       scheme->axis_count);
    if (scheme->dtype.kind == QD_DTYPE_BINARY && (scheme->axis_count > 0 || scheme->block_size > 0))
        return qd_fail(err, QD_INVALID, scheme->block_size > 0 ? "block_size" : "axis",
                       "binary has no scale, and is always packed along the last axis; leave this out");
    return check_block_scaled(scheme, err);
}

qd_status qd_scheme_scale_shape(const qd_scheme *scheme, const qd_shape *shape, qd_shape *out, qd_error *err)
{
    QD_TRY(qd_scheme_check(scheme, err));
    qd_layout layout;
    QD_TRY(qd_scheme_layout(scheme, shape, &layout, err));
    *out = layout.group_shape;
    return QD_OK;
}

qd_plan qd_scheme_codes(const qd_scheme *scheme)
{
    const qd_dtype dtype = scheme->dtype;
    qd_plan plan = {.codes = qd_dtype_element(dtype), .rounding = QD_ROUND_EVEN};
    if (qd_dtype_is_float(dtype)) {
        plan.rounding = QD_ROUND_TO_FORMAT;
        plan.high = qd_small_float_of(plan.codes).largest;
        plan.low = -plan.high;
    } else if (dtype.kind == QD_DTYPE_INT) {
        plan.high = (float)((1 << (dtype.bits - 1)) - 1);
        plan.low = scheme->narrow_range ? -plan.high : -plan.high - 1;
    } else {
        plan.high = (float)((1 << dtype.bits) - 1);
    }
    return plan;
}

bool qd_scheme_refuses_negatives(const qd_scheme *scheme)
{
    return scheme->is_unsigned ||
           (scheme->convention == QD_PYTORCH_QUANTIZATION && scheme->dtype.kind == QD_DTYPE_UINT);
}

qd_status qd_scheme_check_scaled(const qd_scheme *scheme, qd_error *err)
{
    QD_TRY(qd_scheme_check(scheme, err));
    if (scheme->dtype.kind == QD_DTYPE_BINARY)
        return qd_fail(err, QD_INVALID, "dtype",
                       "binary has no scale and no way back to floats; only quantize to it, or choose another dtype");
    return QD_OK;
}
