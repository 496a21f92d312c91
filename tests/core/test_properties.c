/* What must hold for every dtype, convention and grouping, on seeded random tensors. */
#include "tests/core/fixture.h"

#include <float.h>

#include "core/kernels/kernels.h"

TestSuite(properties, .init = set_up, .fini = tear_down);

static const char *const float_dtypes[] = {"float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"};

static qd_scheme random_integer_scheme(size_t conventions)
{
    const qd_dtype dtype = {random_below(&generator, 2) ? QD_DTYPE_INT : QD_DTYPE_UINT,
                            2 + (int)random_below(&generator, 15)};
    qd_scheme scheme = qd_scheme_default(dtype, (qd_convention)random_below(&generator, conventions));
    scheme.narrow_range = random_below(&generator, 2);
    scheme.symmetric = scheme.convention == QD_PYTORCH_QUANTIZATION || random_below(&generator, 2);
    return scheme;
}

static double lowest_code(const qd_scheme *scheme)
{
    return scheme->dtype.kind == QD_DTYPE_UINT ? 0 : -ldexp(1, scheme->dtype.bits - 1) + scheme->narrow_range;
}

static double highest_code(const qd_scheme *scheme)
{
    return ldexp(1, scheme->dtype.bits - (scheme->dtype.kind == QD_DTYPE_INT)) - 1;
}

/* The formulas of docs/conventions.md in double, where one operation on floats, rounded to float, gives what float32
 * does. */
static double unclamped_code(const qd_scheme *scheme, double x, double scale, double zero)
{
    const float v = scheme->convention == QD_ONNX ? (float)(x / scale) : (float)(x * (float)(1 / scale));
    return nearbyintf(v) + zero;
}

static void check_against_formulas(const qd_scheme *scheme, const qd_tensor *input, const qd_range *range)
{
    qd_quantized quantized;
    qd_tensor back, fake;
    qd_report report, fake_report;
    qd_gradients gradients;
    SUCCEEDS(qd_quantize(&context, input, scheme, range, &(qd_quantize_options){.report = &report}, &quantized, &err));
    SUCCEEDS(qd_dequantize(&context, &quantized, &back, &err));
    SUCCEEDS(qd_fake_quantize(&context, input, scheme, range, &fake_report, &fake, &err));
    SUCCEEDS(qd_fake_quantize_gradient(&context, input, input, scheme, range, false, &gradients, &err));
    SAME(&fake, &back);

    const float *x = floats_of(input), *codes = floats_of(&quantized.values), *y = floats_of(&back);
    const float *scale = floats_of(&quantized.scale), *zero = floats_of(&quantized.zero_point);
    const float *passed = floats_of(&gradients.input);
    qd_report expected = {.count = qd_tensor_count(input)};
    size_t wrong = 0;
    for (size_t at = 0; at < expected.count; at++) {
        const size_t group = group_by_coordinates(scheme, &input->shape, at);
        const double u = unclamped_code(scheme, x[at], scale[group], zero[group]);
        const double q = fmax(fmin(u, highest_code(scheme)), lowest_code(scheme));
        const double error = (double)x[at] - y[at];
        wrong +=
            codes[at] != q || y[at] != (float)((q - zero[group]) * scale[group]) || passed[at] != (q == u ? x[at] : 0);
        expected.clipped += q != u;
        expected.signal += (double)x[at] * x[at];
        expected.noise += error * error;
        expected.max_abs = fmax(expected.max_abs, fabs(error));
    }
    cr_assert_eq(wrong, 0, "%s, shape %s", qd_dtype_name(scheme->dtype), qd_shape_text(&input->shape).text);
    cr_assert(report.count == expected.count && report.clipped == expected.clipped &&
              report.max_abs == expected.max_abs);
    cr_assert_float_eq(report.signal, expected.signal, 1e-10 * expected.signal);
    cr_assert_float_eq(report.noise, expected.noise, 1e-10 * expected.noise);
    cr_assert_arr_eq(&report, &fake_report, sizeof report);
}

Test(properties, every_grouping_follows_the_formulas)
{
    for (int trial = 0; trial < 300; trial++) {
        qd_scheme scheme = random_integer_scheme(2);
        qd_tensor input = gaussian_tensor(random_grouping(&scheme));
        context.kernels = trial % 4 ? qd_kernels_best() : &qd_kernels_scalar;
        if (trial % 3 == 0) {
            uint16_t *halves = room(qd_tensor_count(&input), sizeof *halves);
            for (size_t at = 0; at < qd_tensor_count(&input); at++)
                halves[at] = (uint16_t)(random_bits(&generator) & 0xbfff);
            input = (qd_tensor){QD_F16, input.shape, halves};
        }
        /* The range of another tensor, so that some values are clipped. */
        const qd_tensor other = gaussian_tensor(input.shape);
        qd_quantized of_other;
        SUCCEEDS(qd_quantize(&context, &other, &scheme, NULL, NULL, &of_other, &err));
        check_against_formulas(&scheme, &input,
                               trial % 5 ? &(qd_range){&of_other.scale, &of_other.zero_point, NULL, NULL, NULL} : NULL);
    }
}

Test(properties, learnable_sums_follow_the_formulas)
{
    for (int trial = 0; trial < 60; trial++) {
        qd_scheme scheme = scheme_of("uint4", QD_ONNX);
        const qd_tensor input = gaussian_tensor(random_grouping(&scheme)), g = gaussian_tensor(input.shape);
        qd_quantized given;
        qd_gradients actual;
        SUCCEEDS(qd_quantize(&context, &g, &scheme, NULL, NULL, &given, &err));
        const qd_range range = {.scale = &given.scale, .zero_point = &given.zero_point};
        SUCCEEDS(qd_fake_quantize_gradient(&context, &input, &g, &scheme, &range, true, &actual, &err));

        const size_t groups = qd_tensor_count(&given.scale);
        const float *x = input.data, *slope = g.data, *scale = given.scale.data, *zero = floats_of(&given.zero_point);
        double *for_scale = room(groups, sizeof(double)), *for_zero = room(groups, sizeof(double));
        for (size_t at = 0; at < qd_tensor_count(&input); at++) {
            const size_t group = group_by_coordinates(&scheme, &input.shape, at);
            const double u = unclamped_code(&scheme, x[at], scale[group], zero[group]), q = fmax(fmin(u, 15), 0);
            for_scale[group] += slope[at] * (q - zero[group] - (q == u ? (double)x[at] / scale[group] : 0));
            for_zero[group] -= q == u ? 0 : (double)slope[at] * scale[group];
        }
        size_t wrong = 0;
        for (size_t group = 0; group < groups; group++) {
            wrong += fabs(((const float *)actual.scale.data)[group] - for_scale[group]) > 1e-3;
            wrong += fabs(((const float *)actual.zero_point.data)[group] - for_zero[group]) > 1e-5;
        }
        cr_assert_eq(wrong, 0, "trial %d", trial);
    }
}

static int ascending(const void *a, const void *b)
{
    const float first = *(const float *)a, second = *(const float *)b;
    return (first > second) - (first < second);
}

Test(properties, codes_rise_with_the_input_from_the_lowest_to_the_highest)
{
    enum { COUNT = 2000 };
    static const double float_highest[] = {448, 57344, 6};
    float x[COUNT] = {-FLT_MAX, FLT_MAX};
    for (size_t at = 2; at < COUNT; at++)
        x[at] = ldexpf(random_gaussian(&generator), at % 4 ? 0 : (int)random_below(&generator, 260) - 140);
    qsort(x, COUNT, sizeof *x, ascending);

    for (size_t trial = 0; trial < 300; trial++) {
        const bool is_float = trial % 5 == 0;
        const qd_scheme scheme = is_float ? scheme_of(float_dtypes[trial % 3], trial % 2) : random_integer_scheme(3);
        size_t first = 0;
        while (scheme.is_unsigned && x[first] < 0)
            first++;
        const qd_range range = {.amax = FLOATS(0.1F + 3 * (float)random_unit(&generator))};
        qd_quantized quantized;
        SUCCEEDS(qd_quantize(&context, &(qd_tensor){QD_F32, SHAPE(COUNT - first), x + first}, &scheme, &range, NULL,
                             &quantized, &err));

        const float *codes = floats_of(&quantized.values);
        size_t falls = 0;
        for (size_t at = 1; at < COUNT - first; at++)
            falls += !(codes[at] >= codes[at - 1]);
        cr_assert_eq(falls, 0, "%s", qd_dtype_name(scheme.dtype));
        cr_assert_eq(codes[0], is_float ? -float_highest[trial % 3] : lowest_code(&scheme));
        cr_assert_eq(codes[COUNT - first - 1], is_float ? float_highest[trial % 3] : highest_code(&scheme));
    }
}

Test(properties, packing_round_trips)
{
    static const char *const dtypes[] = {"int2", "uint2", "int4", "uint4", "float4_e2m1fn"};
    for (size_t trial = 0; trial < 150; trial++) {
        qd_scheme scheme = scheme_of(dtypes[trial % QD_COUNT(dtypes)], QD_ONNX);
        const qd_tensor input = gaussian_tensor(random_grouping(&scheme));
        qd_quantized loose, packed;
        SUCCEEDS(qd_quantize(&context, &input, &scheme, NULL, NULL, &loose, &err));
        SUCCEEDS(qd_quantize(&context, &input, &scheme, NULL, &(qd_quantize_options){.packed = true}, &packed, &err));

        const size_t bits = (size_t)scheme.dtype.bits, count = qd_tensor_count(&input), size = (count * bits + 7) / 8;
        uint8_t *bytes = room(size, 1);
        for (size_t bit = 0; bit < count * bits; bit++)
            bytes[bit / 8] |=
                (uint8_t)((((const uint8_t *)loose.values.data)[bit / bits] >> bit % bits & 1) << bit % 8);
        SAME(&packed.values, (&(qd_tensor){QD_U8, SHAPE(size), bytes}));

        qd_tensor from_loose, from_packed;
        SUCCEEDS(qd_dequantize(&context, &loose, &from_loose, &err));
        SUCCEEDS(qd_dequantize(&context, &packed, &from_packed, &err));
        SAME(&from_packed, &from_loose);
    }
}

static qd_tensor encoded(const qd_scheme *scheme, const qd_tensor *values)
{
    qd_quantized quantized;
    SUCCEEDS(qd_quantize(&context, values, scheme, &(qd_range){.scale = FLOATS(1)}, NULL, &quantized, &err));
    return quantized.values;
}

/* Each code decodes by the textbook formula and encodes to itself. A tie goes to the even code, and a value just off
 * a tie to the nearer one. `finite_codes` counts the finite codes of one sign, so it is the largest code plus 1. */
static void check_format(const char *dtype, int mantissa_bits, int bias, size_t finite_codes, int sign)
{
    const qd_scheme scheme = scheme_of(dtype, QD_ONNX);
    const qd_element element = qd_dtype_element(scheme.dtype);
    uint8_t codes[128], nearest[3 * 128];
    float values[128], between[3 * 128];
    for (size_t i = 0; i < finite_codes; i++) {
        const int exponent = (int)i >> mantissa_bits;
        const double fraction = ldexp((double)(i % (1U << mantissa_bits)), -mantissa_bits);
        codes[i] = (uint8_t)(i | (size_t)(sign < 0) << (scheme.dtype.bits - 1));
        values[i] = (float)(sign * (exponent ? ldexp(1 + fraction, exponent - bias) : ldexp(fraction, 1 - bias)));
    }
    for (size_t i = 0; i + 1 < finite_codes; i++) {
        const float tie = (values[i] + values[i + 1]) / 2;
        memcpy(between + 3 * i, (float[]){nextafterf(tie, 0), tie, nextafterf(tie, 2 * tie)}, 3 * sizeof(float));
        memcpy(nearest + 3 * i, (uint8_t[]){codes[i], codes[i + i % 2], codes[i + 1]}, 3);
    }

    const qd_shape all = SHAPE(finite_codes), ties = SHAPE(3 * (finite_codes - 1));
    qd_tensor result;
    const qd_quantized quantized = {.scheme = scheme, .values = {QD_U8, all, codes}, .scale = *FLOATS(1)};
    SUCCEEDS(qd_dequantize(&context, &quantized, &result, &err));
    SAME(&result, (&(qd_tensor){QD_F32, all, values}));
    result = encoded(&scheme, &result);
    SAME(&result, (&(qd_tensor){element, all, codes}));
    result = encoded(&scheme, &(qd_tensor){QD_F32, ties, between});
    SAME(&result, (&(qd_tensor){element, ties, nearest}));
}

Test(properties, every_small_float_decodes_and_encodes_to_itself)
{
    for (int trial = 0; trial < 4; trial++) {
        context.kernels = trial / 2 ? qd_kernels_best() : &qd_kernels_scalar;
        const int sign = trial % 2 ? -1 : 1;
        check_format("float8_e4m3fn", 3, 7, 127, sign);
        check_format("float8_e5m2", 2, 15, 124, sign);
        check_format("float4_e2m1fn", 1, 1, 8, sign);
    }
}

Test(properties, threads_change_no_bit)
{
    const qd_tensor input = gaussian_tensor(SHAPE(1031, 7, 111));
    for (int axis = -1; axis < 4; axis++) {
        qd_scheme scheme = scheme_of("uint4", QD_ONNX);
        scheme.axis_count = axis >= 0;
        scheme.axes[0] = axis % 3;
        scheme.block_size = axis == 3 ? 200 : 0;
        qd_quantized quantized[2];
        qd_report reports[2];
        qd_tensor back[2], fake[2];
        qd_gradients gradients[2];
        for (size_t i = 0; i < 2; i++) {
            context.workers = i ? &three_threads : NULL;
            SUCCEEDS(qd_quantize(&context, &input, &scheme, NULL, &(qd_quantize_options){true, &reports[i]},
                                 &quantized[i], &err));
            SUCCEEDS(qd_dequantize(&context, &quantized[i], &back[i], &err));
            SUCCEEDS(qd_fake_quantize(&context, &input, &scheme, NULL, NULL, &fake[i], &err));
            SUCCEEDS(qd_fake_quantize_gradient(&context, &input, &input, &scheme, NULL, axis % 2, &gradients[i], &err));
        }
        SAME(&quantized[1].values, &quantized[0].values);
        SAME(&quantized[1].scale, &quantized[0].scale);
        SAME(&back[1], &fake[0]);
        SAME(&fake[1], &back[0]);
        SAME(&gradients[1].input, &gradients[0].input);
        if (axis % 2)
            SAME(&gradients[1].scale, &gradients[0].scale);
        cr_assert_arr_eq(&reports[1], &reports[0], sizeof reports[0]);
    }
}
