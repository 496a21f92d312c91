#include "core/schemes/scheme.h"

#include <string.h>
#include <strings.h>

#include "core/kernels/small_float.h"

enum { FEWEST_BITS = 2, MOST_BITS = 16 };

/* Without its first letter, each is the name of the signed dtype. */
static const char *const uint_names[MOST_BITS + 1] = {
    [FEWEST_BITS] = "uint2",
    "uint3",
    "uint4",
    "uint5",
    "uint6",
    "uint7",
    "uint8",
    "uint9",
    "uint10",
    "uint11",
    "uint12",
    "uint13",
    "uint14",
    "uint15",
    "uint16",
};

/* The kinds that have one width. */
static const struct {
    const char *name;
    const char *short_name;
    int bits;
    qd_element element;
} fixed_kinds[] = {
    [QD_DTYPE_FLOAT8_E4M3FN] = {"float8_e4m3fn", "f8_e4m3", 8, QD_F8_E4M3},
    [QD_DTYPE_FLOAT8_E5M2] = {"float8_e5m2", "f8_e5m2", 8, QD_F8_E5M2},
    [QD_DTYPE_FLOAT4_E2M1FN] = {"float4_e2m1fn", "f4_e2m1", 4, QD_F4_E2M1},
    [QD_DTYPE_BINARY] = {"binary", "binary", 1, QD_U8},
};

static bool is_integer(qd_dtype dtype)
{
    return dtype.kind == QD_DTYPE_INT || dtype.kind == QD_DTYPE_UINT;
}

static bool exists(qd_dtype dtype)
{
    if (is_integer(dtype))
        return dtype.bits >= FEWEST_BITS && dtype.bits <= MOST_BITS;
    return (size_t)dtype.kind < QD_COUNT(fixed_kinds) && dtype.bits == fixed_kinds[dtype.kind].bits;
}

static const char *without_module(const char *name)
{
    static const char *const modules[] = {"torch.", "np.", "numpy.", "tf.", "jnp.", "ml_dtypes."};
    for (size_t i = 0; i < QD_COUNT(modules); i++) {
        if (strncasecmp(name, modules[i], strlen(modules[i])) == 0)
            return name + strlen(modules[i]);
    }
    return name;
}

qd_status qd_dtype_parse(const char *name, qd_dtype *out, qd_error *err)
{
    const char *bare = without_module(name);
    const char *integer = bare + (bare[0] == 'q' || bare[0] == 'Q'); /* As in qint8. */
    for (int bits = FEWEST_BITS; bits <= MOST_BITS; bits++) {
        const bool is_unsigned = strcasecmp(integer, uint_names[bits]) == 0;
        if (is_unsigned || strcasecmp(integer, uint_names[bits] + 1) == 0) {
            *out = (qd_dtype){is_unsigned ? QD_DTYPE_UINT : QD_DTYPE_INT, bits};
            return QD_OK;
        }
    }
    for (size_t kind = QD_DTYPE_FLOAT8_E4M3FN; kind < QD_COUNT(fixed_kinds); kind++) {
        if (strcasecmp(bare, fixed_kinds[kind].name) == 0 || strcasecmp(bare, fixed_kinds[kind].short_name) == 0) {
            *out = (qd_dtype){(qd_dtype_kind)kind, fixed_kinds[kind].bits};
            return QD_OK;
        }
    }
    return qd_fail(err, QD_INVALID, "dtype",
                   "'%.64s' is not known; choose int2 to int16, uint2 to uint16, float8_e4m3fn, float8_e5m2, "
                   "float4_e2m1fn or binary",
                   name);
}

const char *qd_dtype_name(qd_dtype dtype)
{
    if (!exists(dtype))
        return "unknown";
    if (is_integer(dtype))
        return uint_names[dtype.bits] + (dtype.kind == QD_DTYPE_INT);
    return fixed_kinds[dtype.kind].name;
}

bool qd_dtype_is_float(qd_dtype dtype)
{
    return !is_integer(dtype) && dtype.kind != QD_DTYPE_BINARY;
}

qd_element qd_dtype_element(qd_dtype dtype)
{
    if (dtype.kind == QD_DTYPE_INT)
        return dtype.bits <= 8 ? QD_I8 : QD_I16;
    if (dtype.kind == QD_DTYPE_UINT)
        return dtype.bits <= 8 ? QD_U8 : QD_U16;
    return fixed_kinds[dtype.kind].element;
}

qd_scheme qd_scheme_default(qd_dtype dtype, qd_convention convention)
{
    const bool nvidia = convention == QD_PYTORCH_QUANTIZATION;
    return (qd_scheme){.dtype = dtype,
                       .convention = convention,
                       .symmetric = nvidia || dtype.kind != QD_DTYPE_UINT,
                       .is_unsigned = nvidia && dtype.kind == QD_DTYPE_UINT,
                       .narrow_range = nvidia && dtype.kind == QD_DTYPE_INT};
}

static qd_status check_groups(const qd_scheme *scheme, qd_error *err)
{
    if (scheme->axis_count > QD_MAX_RANK)
        return qd_fail(err, QD_INVALID, "axis", "lists %zu axes; a tensor has at most %d", scheme->axis_count,
                       QD_MAX_RANK);
    if (scheme->block_size > 0 && scheme->axis_count > 1)
        return qd_fail(err, QD_INVALID, "block_size", "blocks lie along one axis, and axis lists %zu; give one",
                       scheme->axis_count);
    if (scheme->dtype.kind == QD_DTYPE_BINARY && (scheme->axis_count > 0 || scheme->block_size > 0))
        return qd_fail(err, QD_INVALID, scheme->block_size > 0 ? "block_size" : "axis",
                       "binary has no scale, and is always packed along the last axis; leave this out");
    return QD_OK;
}

qd_status qd_scheme_check(const qd_scheme *scheme, qd_error *err)
{
    const qd_dtype dtype = scheme->dtype;
    if (is_integer(dtype) && !exists(dtype))
        return qd_fail(err, QD_INVALID, "num_bits", "%d is out of range; choose from %d to %d", dtype.bits, FEWEST_BITS,
                       MOST_BITS);
    if (!exists(dtype))
        return qd_fail(err, QD_INVALID, "dtype", "there is none of this kind with %d bits; choose one by its name",
                       dtype.bits);
    if ((unsigned)scheme->convention > QD_PYTORCH_QUANTIZATION)
        return qd_fail(err, QD_INVALID, "convention", "is not known; choose onnx, pytorch or pytorch_quantization");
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
    return check_groups(scheme, err);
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

qd_status qd_dtype_packed_bits(qd_dtype dtype, bool packed, unsigned *out, qd_error *err)
{
    if (packed && dtype.bits != 2 && dtype.bits != 4)
        return qd_fail(err, QD_INVALID, "packed",
                       "only 2- and 4-bit codes are packed, and %s has %d bits; leave this out", qd_dtype_name(dtype),
                       dtype.bits);
    *out = packed ? (unsigned)dtype.bits : 0;
    return QD_OK;
}
