/* Turns codes, which any program may have made, back into floats. Most of this file refuses values that are no
 * codes. */
#include "core/schemes/quantize.h"

#include <math.h>

#include "core/convert.h"
#include "core/schemes/block_scales.h"
#include "core/schemes/range.h"
#include "core/split.h"

/* The codes as they were given. `plan.codes` and `plan.packed_bits` say how `data` is read. */
typedef struct given_codes {
    const qd_kernels *kernels;
    const qd_quantized *quantized;
    const qd_layout *layout;
    qd_plan plan;
    const void *data;
} given_codes;

static qd_status refuse_code(const given_codes *given, size_t at, double value, qd_error *err)
{
    const qd_scheme *scheme = &given->quantized->scheme;
    const char *name = qd_dtype_name(scheme->dtype);
    const qd_label index = qd_index_text(&given->layout->shape, at);
    if (qd_dtype_is_float(scheme->dtype))
        return qd_fail(err, QD_UNUSABLE, "values",
                       "%.9g at %s is not a value of %s; send codes as they were quantized, with their dtype", value,
                       index.text, name);
    return qd_fail(err, QD_UNUSABLE, "values",
                   "%.9g at %s is not a code of %s%s, which has the integers from %g to %g; give the dtype that it was "
                   "quantized to",
                   value, index.text, name, scheme->narrow_range ? " with narrow_range" : "", given->plan.low,
                   given->plan.high);
}

/* The index of the first value that is no code, or `n`. A value is a code if rounding and clamping leave it as it
 * is. */
static size_t first_non_code(const given_codes *given, size_t n, const float *values)
{
    static const float one = 1;
    qd_plan identity = qd_scheme_codes(&given->quantized->scheme);
    identity.factor = identity.step = &one;
    const qd_patch all = qd_single_run(n), single = qd_single_run(1);
    if (!qd_element_is_float(given->plan.codes) && identity.rounding != QD_ROUND_TO_FORMAT) {
        float min = identity.low, max = identity.high; /* Values that came as integers only have to be in range. */
        if (given->kernels->range(&all, values, &min, &max) && min == identity.low && max == identity.high)
            return n;
    }
    float rounded[QD_TILE];
    if (given->kernels->fake_quantize(&identity, &all, values, rounded, NULL)) {
        int changed = 0;
        for (size_t at = 0; at < n; at++)
            changed |= rounded[at] != values[at];
        if (!changed)
            return n;
    }
    size_t at = 0;
    while (at < n && given->kernels->fake_quantize(&identity, &single, values + at, rounded, NULL) &&
           rounded[0] == values[at])
        at++;
    return at;
}

static qd_status check_tile(const given_codes *given, size_t start, size_t n, qd_error *err)
{
    const void *data = given->data;
    const qd_element element = given->plan.codes;
    const unsigned bits = given->plan.packed_bits;
    uint8_t unpacked[QD_TILE];
    if (bits)
        given->kernels->unpack(bits, element == QD_I8, n, (const uint8_t *)data + start * bits / 8, unpacked);
    float room[QD_TILE];
    const float *values = qd_floats_at(given->kernels, element, bits ? unpacked : data, bits ? 0 : start, n, room);

    const size_t bad = first_non_code(given, n, values);
    if (bad < n && !isfinite(values[bad]))
        return qd_piece_check_finite(given->kernels, &given->layout->shape,
                                     (qd_piece){QD_F32, values + bad, start + bad, 1}, "values", err);
    if (bad < n)
        return refuse_code(given, start + bad, values[bad], err);

    /* A float64 such as 3.0000000001 has become 3 as a float32, and passed above. It is no integer code, so it is
     * refused here. For a float dtype, rounding to float32 is accepted. */
    const bool exact = element == QD_F64 && given->plan.rounding != QD_ROUND_TO_FORMAT;
    for (size_t at = 0; exact && at < n; at++) {
        if (((const double *)data)[start + at] != values[at])
            return refuse_code(given, start + at, ((const double *)data)[start + at], err);
    }
    /* A float of under 8 bits lies in the low bits of its byte, and widening has ignored the others. */
    const int width = qd_small_float_of(element).bits;
    for (size_t at = 0; width > 0 && width < 8 && !bits && at < n; at++) {
        if (((const uint8_t *)data)[start + at] >> width)
            return refuse_code(given, start + at, ((const uint8_t *)data)[start + at], err);
    }
    return QD_OK;
}

static qd_status check_tiles(const given_codes *given, size_t first, size_t end, qd_error *err)
{
    for (size_t start = first; start < end; start += QD_TILE)
        QD_TRY(check_tile(given, start, qd_min_size(QD_TILE, end - start), err));
    return QD_OK;
}

static bool screen_part(void *given, size_t part, size_t first, size_t count)
{
    (void)part;
    qd_error ignored;
    return check_tiles(given, first, first + count, &ignored) == QD_OK;
}

/* The workers only find the first part with a fault, which is then checked again for its error. */
static qd_status check_codes(const qd_workers *workers, given_codes *given, qd_error *err)
{
    const qd_split split = qd_split_into(given->layout->count, QD_MOST_PARTS);
    return check_tiles(given, qd_run_split(workers, split, screen_part, given), split.count, err);
}

/* True if the codes come in the dtype's own element type and fill its width, and narrow_range excludes none of them.
 * Every bit pattern is then either a valid code, or a NaN or an infinity, which the dequantizing kernel notices by
 * itself. */
static bool needs_no_check(const given_codes *given)
{
    const qd_scheme *scheme = &given->quantized->scheme;
    const unsigned width =
        given->plan.packed_bits ? given->plan.packed_bits : 8 * (unsigned)qd_element_size(given->plan.codes);
    return given->plan.codes == qd_dtype_element(scheme->dtype) && (unsigned)scheme->dtype.bits == width &&
           !(scheme->narrow_range && scheme->dtype.kind == QD_DTYPE_INT);
}

static qd_status read_packed(const qd_context *context, given_codes *given, qd_error *err)
{
    const qd_tensor *values = &given->quantized->values;
    const size_t needed = qd_divide_up(given->layout->count, 8 / given->plan.packed_bits);
    if (values->shape.rank != 1 || values->shape.dims[0] != needed)
        return qd_fail(
            err, QD_INVALID, "values",
            "has shape %s, but %s codes of shape %s pack into a flat vector of %zu bytes; check shape and dtype",
            qd_shape_text(&values->shape).text, qd_dtype_name(given->quantized->scheme.dtype),
            qd_shape_text(&given->layout->shape).text, needed);
    /* JSON has no byte type, so packed codes may have arrived as floats. A NaN is refused as any other non-byte is. */
    qd_tensor bytes;
    const qd_status status = qd_tensor_to_integers(context, values, QD_U8, "values",
                                                   "is not a byte; send packed codes as integers", &bytes, err);
    given->data = bytes.data;
    if (status == QD_NOT_FINITE)
        return err->status = QD_UNUSABLE;
    return status;
}

/* Reads scales that may be negative. Their magnitudes must pass the usual checks, and the plan gets the signed
 * values. */
static qd_status read_signed_scale(const qd_context *context, qd_range range, given_codes *given, qd_error *err)
{
    qd_tensor floats, magnitudes;
    QD_TRY(qd_shape_check(&range.scale->shape, "scale", err));
    QD_TRY(qd_tensor_to_floats(context, range.scale, &floats, err));
    float *values = QD_TRY_NEW(qd_tensor_new(context->arena, QD_F32, &floats.shape, &magnitudes, err));
    for (size_t at = 0, count = qd_tensor_count(&floats); at < count; at++)
        values[at] = fabsf(((const float *)floats.data)[at]);
    range.scale = &magnitudes;
    QD_TRY(qd_range_read_scale(context, &given->quantized->scheme, &range, &given->layout->group_shape,
                               &given->plan.step, &given->plan.zero, err));
    given->plan.step = floats.data;
    return QD_OK;
}

static qd_status read_scale(const qd_context *context, bool is_signed, given_codes *given, qd_error *err)
{
    const qd_quantized *quantized = given->quantized;
    /* A scale with no elements may have NULL data without being missing. */
    if (!quantized->scale.data && qd_tensor_count(&quantized->scale) > 0)
        return qd_fail(err, QD_INVALID, "scale", "is missing; send the one that the codes were made with");
    const qd_range range = {.scale = &quantized->scale,
                            .zero_point = quantized->zero_point.data ? &quantized->zero_point : NULL};
    if (is_signed)
        return read_signed_scale(context, range, given, err);
    return qd_range_read_scale(context, &quantized->scheme, &range, &given->layout->group_shape, &given->plan.step,
                               &given->plan.zero, err);
}

qd_status qd_format_dequantize(const qd_context *context, const qd_quantized *quantized, const qd_blocks *blocks,
                               bool signed_scales, qd_tensor *output, qd_error *err)
{
    const qd_scheme *scheme = &quantized->scheme;
    const qd_tensor *values = &quantized->values;
    const qd_quant_format format = qd_format_for_input(scheme, blocks, QD_F32);
    QD_TRY(qd_format_check_scaled(&format, err));
    QD_TRY(qd_check_has_global_scale(&format, err));
    QD_TRY(qd_shape_check(&values->shape, "values", err));
    qd_layout layout;
    given_codes given = {context->kernels, quantized, &layout, qd_scheme_codes(scheme), values->data};
    QD_TRY(qd_dtype_packed_bits(scheme->dtype, quantized->packed, &given.plan.packed_bits, err));
    QD_TRY(qd_format_layout(&format, quantized->packed ? &quantized->shape : &values->shape, &layout, err));

    if (quantized->packed)
        QD_TRY(read_packed(context, &given, err));
    else if (!qd_dtype_is_float(scheme->dtype) || values->element != QD_U8)
        given.plan.codes = values->element;
    QD_TRY(read_scale(context, signed_scales, &given, err));
    if (qd_dtype_has_global_scale(scheme->dtype)) {
        float *steps = QD_TRY_NEW(qd_arena_alloc(context->arena, layout.groups, sizeof *steps, err));
        qd_block_steps(&format, layout.groups, given.plan.step, steps);
        given.plan.step = steps;
    }
    if (!needs_no_check(&given))
        QD_TRY(check_codes(context->workers, &given, err));

    float *y = QD_TRY_NEW(qd_tensor_new(context->arena, QD_F32, &layout.shape, output, err));
    const qd_status status =
        qd_plan_dequantize(&(qd_plan_job){context, &given.plan, &layout, "values"}, given.data, y, err);
    if (status != QD_OK)
        /* If a code itself is NaN, saying so helps more than blaming the scale. */
        QD_TRY(check_codes(context->workers, &given, err));
    return status;
}

qd_status qd_dequantize(const qd_context *context, const qd_quantized *quantized, qd_tensor *output, qd_error *err)
{
    return qd_format_dequantize(context, quantized, NULL, false, output, err);
}

qd_status qd_dequantize_signed(const qd_context *context, const qd_quantized *quantized, qd_tensor *output,
                               qd_error *err)
{
    return qd_format_dequantize(context, quantized, NULL, true, output, err);
}

qd_status qd_dequantize_blocks(const qd_context *context, const qd_quantized *quantized, const qd_blocks *blocks,
                               qd_tensor *output, qd_error *err)
{
    return qd_format_dequantize(context, quantized, blocks, false, output, err);
}
