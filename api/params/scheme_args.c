#include "api/params/scheme_args.h"

const qd_field qd_scheme_fields[] = {
    {QD_FIELD(qd_scheme_args, dtype, TEXT), .help = QD_DTYPE_NAMES ". The default is int8."},
    {QD_FIELD(qd_scheme_args, num_bits, INT),
     .help = "The width of an integer dtype, 2 to 16, as MaxCalibrator spells it."},
    {.name = "unsigned",
     .type = QD_FIELD_BOOL,
     .offset = offsetof(qd_scheme_args, is_unsigned),
     .help = "Chooses a uint dtype whose zero point is 0, and refuses negative data."},
    {QD_FIELD(qd_scheme_args, symmetric, BOOL),
     .help = "False derives a zero point from the range. The default is true, but false for a uint dtype."},
    {QD_FIELD(qd_scheme_args, narrow_range, BOOL),
     .help = "Drops the lowest code of an int dtype. The default is true only under pytorch_quantization."},
    {QD_FIELD(qd_scheme_args, axis, INTS), .min = INT32_MIN, .max = INT32_MAX,
     .help = "The dimension, or dimensions, along which each index has its own scale. Negative counts from the end."},
    {QD_FIELD(qd_scheme_args, block_size, INTS), .min = 1, .max = INT64_MAX,
     .help = "One scale per block of this many along axis, or along the last dimension. A list is the shape of a tile "
             "over the last dimensions."},
    {QD_FIELD(qd_scheme_args, convention, CHOICE), .choices = qd_convention_names,
     .help = "Whose arithmetic to follow, bit for bit. The default is onnx, but compressed_tensors for nvfp4, mxfp4, "
             "mxfp8 and tiles of float8_e4m3fn."},
    {0},
};

const qd_field qd_format_fields[] = {
    {QD_FIELD(qd_format_args, scheme, GROUP), .fields = qd_scheme_fields},
    {QD_FIELD(qd_format_args, scaling_mode, CHOICE), .choices = qd_scaling_mode_names,
     .help = "How torchao chooses the scales of mxfp4 and mxfp8. The default is floor."},
    {0},
};

static qd_status read_named_dtype(const qd_scheme_args *args, qd_dtype *out, qd_error *err)
{
    QD_TRY(qd_dtype_parse(args->dtype.value, out, err));
    if (args->num_bits.given && args->num_bits.value != out->bits)
        return qd_fail(err, QD_INVALID, "num_bits", "is %lld, but dtype is %s; give one of the two",
                       (long long)args->num_bits.value, qd_dtype_name(*out));
    if (args->is_unsigned.value && out->kind != QD_DTYPE_UINT)
        return qd_fail(err, QD_INVALID, "unsigned", "is true, but dtype is %s; give a uint dtype, or num_bits",
                       qd_dtype_name(*out));
    return QD_OK;
}

static qd_status read_dtype(const qd_scheme_args *args, const qd_scheme *base, qd_dtype *out, qd_error *err)
{
    if (args->dtype.given)
        return read_named_dtype(args, out, err);

    *out = base->dtype;
    if (args->num_bits.given) {
        if (args->num_bits.value < QD_MIN_BITS || args->num_bits.value > QD_MAX_BITS)
            return qd_fail(err, QD_INVALID, "num_bits", "is %lld; it must be 2 to 16", (long long)args->num_bits.value);
        *out = (qd_dtype){out->kind == QD_DTYPE_UINT ? QD_DTYPE_UINT : QD_DTYPE_INT, (int)args->num_bits.value};
    }
    if (args->is_unsigned.value)
        out->kind = QD_DTYPE_UINT;
    else if (args->is_unsigned.given && base->is_unsigned)
        out->kind = QD_DTYPE_INT;
    return QD_OK;
}

/* The value of `unsigned`, `symmetric` or `narrow_range`. The request's own value comes first. Next comes the base
 * scheme's, if the dtype is of the same kind (`inherits`) and that value was chosen on purpose, which shows in its
 * differing from the base's default. Otherwise it is `fallback`, the default of the new dtype and convention. */
static bool read_switch(qd_bool_arg arg, bool inherits, bool base, bool base_default, bool fallback)
{
    if (arg.given)
        return arg.value;
    return inherits && base != base_default ? base : fallback;
}

static bool asks_for_tiles(const qd_scheme_args *args)
{
    return args->block_size.count > 1;
}

static qd_convention read_convention(const qd_scheme_args *args, qd_dtype dtype, qd_convention base)
{
    if (args->convention.given)
        return (qd_convention)args->convention.value;
    const bool is_block_format =
        qd_dtype_is_block_scaled(dtype) || (asks_for_tiles(args) && dtype.kind == QD_DTYPE_FLOAT8_E4M3FN);
    return is_block_format ? QD_COMPRESSED_TENSORS : base;
}

/* qd_scheme has room for one block size only, so for tiles it gets the first of their sizes. That is enough for a
 * calibrator, which refuses any block size. */
static qd_status read_scheme(const qd_scheme_args *args, const qd_scheme *base, qd_scheme *out, qd_error *err)
{
    const qd_scheme start = base ? *base : qd_scheme_default((qd_dtype){QD_DTYPE_INT, 8}, QD_ONNX);
    qd_dtype dtype;
    QD_TRY(read_dtype(args, &start, &dtype, err));
    const qd_convention convention = read_convention(args, dtype, start.convention);

    const qd_scheme was = qd_scheme_default(start.dtype, start.convention);
    const qd_scheme usual = qd_scheme_default(dtype, convention);
    const bool inherits = dtype.kind == start.dtype.kind;
    qd_scheme scheme = start;
    scheme.dtype = dtype;
    scheme.convention = convention;
    scheme.is_unsigned =
        read_switch(args->is_unsigned, inherits, start.is_unsigned, was.is_unsigned, usual.is_unsigned);
    scheme.symmetric = read_switch(args->symmetric, inherits, start.symmetric, was.symmetric, usual.symmetric);
    scheme.narrow_range =
        read_switch(args->narrow_range, inherits, start.narrow_range, was.narrow_range, usual.narrow_range);

    if (args->axis.given) {
        scheme.axis_count = args->axis.count;
        for (size_t i = 0; i < QD_MAX_RANK; i++)
            scheme.axes[i] = (int)args->axis.values[i];
    }
    if (args->block_size.count > 0)
        scheme.block_size = (size_t)args->block_size.values[0];
    else if (usual.block_size != 0)
        scheme.block_size = usual.block_size;
    *out = scheme;
    return QD_OK;
}

qd_status qd_scheme_from_args(const qd_scheme_args *args, const qd_scheme *base, qd_scheme *out, qd_error *err)
{
    QD_TRY(read_scheme(args, base, out, err));
    return qd_scheme_check(out, err);
}

qd_status qd_format_from_args(const qd_format_args *args, qd_quant_format *out, qd_error *err)
{
    *out = (qd_quant_format){.blocks.scaling_mode = (qd_scaling_mode)args->scaling_mode.value};
    QD_TRY(read_scheme(&args->scheme, NULL, &out->scheme, err));
    if (asks_for_tiles(&args->scheme)) {
        out->scheme.block_size = qd_dtype_block_size(out->scheme.dtype);
        out->blocks.tile.rank = args->scheme.block_size.count;
        for (size_t i = 0; i < out->blocks.tile.rank; i++)
            out->blocks.tile.dims[i] = (size_t)args->scheme.block_size.values[i];
    }
    if (args->scaling_mode.given && out->scheme.convention != QD_TORCHAO)
        return qd_fail(err, QD_INVALID, "scaling_mode",
                       "is read only by convention=torchao; add that, or leave this out");
    return qd_format_check(out, err);
}

qd_status qd_set_global_scale(qd_quant_format *format, float global_scale, qd_error *err)
{
    /* In a format, 0 means that there is none. */
    if (global_scale == 0)
        return qd_fail(err, QD_INVALID, "global_scale", "is 0; send a positive float32, or leave it out");
    format->blocks.global_scale = global_scale;
    return qd_format_check(format, err);
}

void qd_put_scheme(qd_value *object, const qd_scheme *scheme)
{
    const qd_quant_format format = qd_format_of(scheme);
    qd_put_format(object, &format);
}

void qd_put_format(qd_value *object, const qd_quant_format *format)
{
    const qd_scheme *scheme = &format->scheme;
    qd_put_text(object, "dtype", qd_dtype_name(scheme->dtype));
    qd_put_int(object, "num_bits", scheme->dtype.bits);
    qd_put_bool(object, "unsigned", scheme->is_unsigned);
    qd_put_bool(object, "symmetric", scheme->symmetric);
    qd_put_bool(object, "narrow_range", scheme->narrow_range);
    if (scheme->axis_count <= 1) {
        qd_put_int_or_null(object, "axis", scheme->axis_count == 1, scheme->axes[0]);
    } else {
        qd_value *axes = qd_put_array(object, "axis");
        for (size_t i = 0; i < scheme->axis_count; i++)
            qd_put_int(axes, NULL, scheme->axes[i]);
    }
    if (qd_format_has_tiles(format))
        qd_put_shape(object, "block_size", &format->blocks.tile);
    else
        qd_put_int_or_null(object, "block_size", scheme->block_size != 0, (int64_t)scheme->block_size);
    qd_put_text(object, "convention", qd_convention_names[scheme->convention]);
    if (scheme->convention == QD_TORCHAO && qd_dtype_is_mx(scheme->dtype))
        qd_put_text(object, "scaling_mode", qd_scaling_mode_names[format->blocks.scaling_mode]);
}

qd_value *qd_put_report(qd_value *object, const qd_report *report)
{
    qd_value *members = qd_put_object(object, "report");
    qd_put_double(members, "sqnr_db", qd_decibels(report->signal, report->noise));
    qd_put_double(members, "max_abs", report->max_abs);
    qd_put_double(members, "mse", report->count > 0 ? report->noise / (double)report->count : 0);
    qd_put_int(members, "clipped", (int64_t)report->clipped);
    return members;
}

void qd_put_quantized(qd_value *object, const qd_quantized *quantized, const qd_blocks *blocks,
                      const qd_tensor *global_scale)
{
    qd_put_tensor(object, "values", &quantized->values);
    if (quantized->scheme.dtype.kind != QD_DTYPE_BINARY) {
        qd_put_tensor(object, "scale", &quantized->scale);
        qd_put_tensor(object, "zero_point", &quantized->zero_point);
    }
    if (qd_dtype_has_global_scale(quantized->scheme.dtype))
        qd_put_tensor(object, "global_scale", global_scale);
    qd_put_format(object, &(qd_quant_format){quantized->scheme, QD_F32, *blocks});
    if (quantized->packed)
        qd_put_bool(object, "packed", true);
    /* `values` alone does not show the shape if it is packed, or empty: in JSON, a tensor of shape [0, 3] is []. */
    if (quantized->packed || (quantized->shape.rank > 1 && qd_shape_count(&quantized->shape) == 0))
        qd_put_shape(object, "shape", &quantized->shape);
}
