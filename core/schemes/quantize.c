/* The public functions that quantize a tensor, fake-quantize it, give the gradient of fake quantization, or derive a
 * scale. */
#include "core/schemes/quantize.h"

#include "core/convert.h"
#include "core/schemes/block_pass.h"
#include "core/schemes/range.h"

static qd_status quantize(const qd_context *context, const qd_tensor *input, const qd_quant_format *format,
                          const qd_range *range, qd_quantize_options asked, qd_quantized *out, float *global_scale,
                          qd_error *err)
{
    const qd_scheme *scheme = &format->scheme;
    QD_TRY(qd_format_check(format, err));
    *out = (qd_quantized){.scheme = *scheme, .shape = input->shape};
    if (scheme->dtype.kind == QD_DTYPE_BINARY) {
        const char *field = "report";
        if (qd_range_first(range, &field) || asked.report)
            return qd_fail(err, QD_INVALID, field, "binary keeps only x > threshold, and has no scale; leave this out");
        return qd_binarize(context, input, NULL, &out->values, err);
    }

    unsigned packed_bits = 0;
    qd_layout layout;
    QD_TRY(qd_dtype_packed_bits(scheme->dtype, asked.packed, &packed_bits, err));
    QD_TRY(qd_shape_check(&input->shape, "input", err));
    QD_TRY(qd_format_layout(format, &input->shape, &layout, err));
    out->packed = asked.packed;
    const qd_shape shape = packed_bits ? qd_vector_shape(qd_divide_up(layout.count, 8 / packed_bits)) : input->shape;
    void *codes = QD_TRY_NEW(qd_tensor_new(context->arena, packed_bits ? QD_U8 : qd_dtype_element(scheme->dtype),
                                           &shape, &out->values, err));

    qd_scaling scaling;
    const char *field = NULL;
    if (!asked.report && !qd_range_first(range, &field) && qd_block_pass_suits(format, &layout)) {
        qd_quant_format whole = *format;
        float *scale = QD_TRY_NEW(qd_arena_alloc(context->arena, layout.groups, sizeof *scale, err));
        if (qd_block_pass(context, input, &whole, asked.packed, scale, codes)) {
            *global_scale = whole.blocks.global_scale;
            scaling = (qd_scaling){.scale = scale};
            return qd_scaling_tensors(context->arena, scheme, &scaling, &layout.group_shape, &out->scale,
                                      &out->zero_point, err);
        }
    }
    QD_TRY(qd_range_resolve_for(context, format, range, input, &layout, &scaling, err));
    *global_scale = scaling.global_scale;
    QD_TRY(
        qd_scaling_tensors(context->arena, scheme, &scaling, &layout.group_shape, &out->scale, &out->zero_point, err));
    scaling.plan.packed_bits = packed_bits;
    /* If there are no zero points, `after` becomes NULL, and the kernels skip the addition. */
    scaling.plan.after = scaling.zero_point;
    return qd_plan_quantize(&(qd_plan_job){context, &scaling.plan, &layout, "input"}, input, codes, asked.report, err);
}

qd_status qd_quantize_blocks(const qd_context *context, const qd_tensor *input, const qd_scheme *scheme,
                             const qd_blocks *blocks, const qd_range *range, const qd_quantize_options *options,
                             qd_quantized *out, float *global_scale, qd_error *err)
{
    if (qd_dtype_has_global_scale(scheme->dtype) && !global_scale)
        return qd_fail(err, QD_INVALID, "dtype",
                       "nvfp4's codes mean nothing without their global scale; get it from qd_quantize_blocks");
    const qd_quant_format format = qd_format_for_input(scheme, blocks, input->element);
    qd_quantized result; /* `out` is written last, since the arguments may point into it. */
    float used = 0;
    QD_TRY(
        quantize(context, input, &format, range, options ? *options : (qd_quantize_options){0}, &result, &used, err));
    *out = result;
    if (global_scale)
        *global_scale = used;
    return QD_OK;
}

qd_status qd_quantize(const qd_context *context, const qd_tensor *input, const qd_scheme *scheme, const qd_range *range,
                      const qd_quantize_options *options, qd_quantized *out, qd_error *err)
{
    return qd_quantize_blocks(context, input, scheme, NULL, range, options, out, NULL, err);
}

qd_status qd_fake_quantize_blocks(const qd_context *context, const qd_tensor *input, const qd_scheme *scheme,
                                  const qd_blocks *blocks, const qd_range *range, qd_report *report, qd_tensor *output,
                                  qd_error *err)
{
    const qd_quant_format format = qd_format_for_input(scheme, blocks, input->element);
    QD_TRY(qd_format_check_scaled(&format, err));
    qd_layout layout;
    qd_scaling scaling;
    QD_TRY(qd_range_resolve_for(context, &format, range, input, &layout, &scaling, err));
    const qd_tensor source = *input; /* `output` may be `input`. */
    float *y = QD_TRY_NEW(qd_tensor_new(context->arena, QD_F32, &source.shape, output, err));
    return qd_plan_fake_quantize(&(qd_plan_job){context, &scaling.plan, &layout, "input"}, &source, y, report, err);
}

qd_status qd_fake_quantize(const qd_context *context, const qd_tensor *input, const qd_scheme *scheme,
                           const qd_range *range, qd_report *report, qd_tensor *output, qd_error *err)
{
    return qd_fake_quantize_blocks(context, input, scheme, NULL, range, report, output, err);
}

qd_status qd_format_gradient(const qd_context *context, const qd_tensor *input, const qd_tensor *output_gradient,
                             const qd_quant_format *format, const qd_range *range, bool learnable, qd_gradients *out,
                             qd_error *err)
{
    const qd_scheme *scheme = &format->scheme;
    QD_TRY(qd_format_check_scaled(format, err));
    if (learnable && qd_dtype_is_block_scaled(scheme->dtype))
        return qd_fail(err, QD_INVALID, "learnable", "the scales of %s are too coarse to be learned; leave this out",
                       qd_dtype_name(scheme->dtype));
    if (learnable && scheme->convention == QD_PYTORCH_QUANTIZATION)
        return qd_fail(err, QD_INVALID, "learnable",
                       "pytorch_quantization has no gradient for its scale; choose the convention pytorch or onnx");
    qd_layout layout;
    qd_scaling scaling;
    QD_TRY(qd_range_resolve_for(context, format, range, input, &layout, &scaling, err));
    QD_TRY(qd_shape_check(&output_gradient->shape, "gradients", err));
    if (!qd_shape_equal(&output_gradient->shape, &input->shape))
        return qd_fail(err, QD_INVALID, "gradients", "has shape %s, but input has %s; send one for each element",
                       qd_shape_text(&output_gradient->shape).text, qd_shape_text(&input->shape).text);

    /* PyTorch multiplies the gradient by a mask of 0 and 1, so a negative gradient that is stopped becomes -0. */
    scaling.plan.signed_zeros = scheme->convention == QD_PYTORCH;
    if (learnable && scheme->convention == QD_PYTORCH) {
        /* PyTorch's learnable kernel adds the zero point first, and rounds the sum. */
        scaling.plan.before = scaling.plan.after;
        scaling.plan.after = NULL;
    }
    const qd_plan_job job = {context, &scaling.plan, &layout, "input"};
    qd_gradients result = {0}; /* `out` is written last, since the arguments may point into it. */
    const qd_sums sums = {learnable ? QD_SUM_LEARNABLE : QD_SUM_NOTHING, &result.scale, &result.zero_point};
    QD_TRY(qd_plan_gradient(&job, input, output_gradient, &result.input, sums, err));
    *out = result;
    return QD_OK;
}

qd_status qd_fake_quantize_gradient(const qd_context *context, const qd_tensor *input, const qd_tensor *output_gradient,
                                    const qd_scheme *scheme, const qd_range *range, bool learnable, qd_gradients *out,
                                    qd_error *err)
{
    const qd_quant_format format = qd_format_for_input(scheme, NULL, input->element);
    return qd_format_gradient(context, input, output_gradient, &format, range, learnable, out, err);
}

qd_status qd_format_derive_scale(const qd_context *context, const qd_quant_format *format, const qd_range *range,
                                 qd_tensor *scale, qd_tensor *zero_point, qd_error *err)
{
    QD_TRY(qd_format_check_scaled(format, err));
    const char *field = NULL;
    const qd_tensor *first = qd_range_first(range, &field);
    if (!first)
        return qd_fail(err, QD_INVALID, "range", "is empty; give scale, amax, or min and max");
    const qd_shape shape = first->shape;
    QD_TRY(qd_shape_check(&shape, field, err));
    qd_scaling scaling;
    QD_TRY(qd_range_resolve(context, format, range, &shape, &scaling, err));
    return qd_scaling_tensors(context->arena, &format->scheme, &scaling, &shape, scale, zero_point, err);
}

qd_status qd_derive_scale(const qd_context *context, const qd_scheme *scheme, const qd_range *range, qd_tensor *scale,
                          qd_tensor *zero_point, qd_error *err)
{
    const qd_quant_format format = qd_format_of(scheme);
    return qd_format_derive_scale(context, &format, range, scale, zero_point, err);
}
