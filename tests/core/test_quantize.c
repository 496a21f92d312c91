/* Small cases worked by hand, and what is refused. */
#include "tests/core/fixture.h"

#include <float.h>

TestSuite(quantize, .init = set_up, .fini = tear_down);

static qd_quantized result;
static qd_tensor output;

static qd_status quantize(qd_scheme scheme, const qd_tensor *input, qd_range range)
{
    return qd_quantize(&context, input, &scheme, &range, NULL, &result, &err);
}

static qd_status dequantize(qd_scheme scheme, const qd_tensor *values, float scale)
{
    return qd_dequantize(&context, &(qd_quantized){.scheme = scheme, .values = *values, .scale = *FLOATS(scale)},
                         &output, &err);
}

static qd_scheme onnx(const char *dtype)
{
    return scheme_of(dtype, QD_ONNX);
}

Test(quantize, dtypes_are_read_as_frameworks_spell_them)
{
    static const char *const names[][2] = {
        {"INT8", "int8"},
        {"torch.int8", "int8"},
        {"np.uint8", "uint8"},
        {"torch.qint8", "int8"},
        {"tf.quint16", "uint16"},
        {"int2", "int2"},
        {"torch.float8_e4m3fn", "float8_e4m3fn"},
        {"F8_E5M2", "float8_e5m2"},
        {"binary", "binary"},
    };
    for (size_t i = 0; i < QD_COUNT(names); i++)
        cr_assert_str_eq(qd_dtype_name(onnx(names[i][0]).dtype), names[i][1]);
    static const char *const unknown[] = {"",      "q",     "int",    "int1",           "int17",
                                          "int08", "int8 ", "torch.", "float8_e4m3fnuz"};
    for (size_t i = 0; i < QD_COUNT(unknown); i++)
        REFUSES(qd_dtype_parse(unknown[i], &(qd_dtype){0}, &err), QD_INVALID, "choose int2 to int16");
}

static void expect_derived(qd_scheme scheme, float min, float max, float scale, float zero_point)
{
    qd_tensor scales, zeros;
    SUCCEEDS(
        qd_derive_scale(&context, &scheme, &(qd_range){.min = FLOATS(min), .max = FLOATS(max)}, &scales, &zeros, &err));
    cr_expect(floats_of(&scales)[0] == scale && floats_of(&zeros)[0] == zero_point, "%s on [%g, %g] gave %g and %g",
              qd_dtype_name(scheme.dtype), min, max, floats_of(&scales)[0], floats_of(&zeros)[0]);
}

Test(quantize, each_convention_derives_its_own_scale)
{
    expect_derived(onnx("int8"), -254, 3, 2, 0);
    expect_derived(scheme_of("int8", QD_PYTORCH), -255, 3, 2, 0);
    expect_derived(scheme_of("uint8", QD_PYTORCH_QUANTIZATION), 1, 510, 2, 0);
    expect_derived(onnx("uint8"), -21, 489, 2, 10);
    expect_derived(onnx("uint8"), 100, 510, 2, 0);
    expect_derived(onnx("float8_e4m3fn"), -896, 0, 2, 0);
    expect_derived(onnx("int8"), 0, 0, 1, 0);
    expect_derived(scheme_of("int8", QD_PYTORCH), 0, 0, 0x1p-23F, 0);
    expect_derived(scheme_of("int8", QD_PYTORCH_QUANTIZATION), 0, 0x1p-24F, 1, 0);

    qd_scheme centred = onnx("uint4");
    centred.symmetric = true;
    expect_derived(centred, -14, 0, 2, 8);
    centred.convention = QD_PYTORCH;
    expect_derived(centred, -15, 0, 2, 7);
}

Test(quantize, ties_go_to_even_before_the_zero_point_is_added)
{
    SUCCEEDS(quantize(onnx("int8"), FLOATS(1, 3, -1, 5, 1e38F, -1e38F),
                      (qd_range){.scale = FLOATS(2), .zero_point = FLOATS(1)}));
    SAME(&result.values, VECTOR(QD_I8, int8_t, 1, 3, 1, 3, 127, -128));
}

Test(quantize, only_pytorch_quantization_keeps_a_negative_zero)
{
    for (qd_convention convention = QD_ONNX; convention <= QD_PYTORCH_QUANTIZATION; convention++) {
        const qd_scheme scheme = scheme_of("int8", convention);
        SUCCEEDS(
            qd_fake_quantize(&context, FLOATS(-0.25F), &scheme, &(qd_range){.scale = FLOATS(1)}, NULL, &output, &err));
        SAME(&output, FLOATS(convention == QD_PYTORCH_QUANTIZATION ? -0.0F : 0.0F));
    }
}

Test(quantize, gradients_stop_where_each_convention_says)
{
    const qd_range range = {.scale = FLOATS(1)};
    qd_scheme scheme = scheme_of("int4", QD_PYTORCH);
    qd_gradients gradients;
    SUCCEEDS(qd_fake_quantize_gradient(&context, FLOATS(7, 7.25F, 7.5F), FLOATS(1, 2, 4), &scheme, &range, true,
                                       &gradients, &err));
    SAME(&gradients.input, FLOATS(1, 2, 0));
    cr_assert(floats_of(&gradients.scale)[0] == 2 * -0.25F + 4 * 7 && floats_of(&gradients.zero_point)[0] == -4);

    scheme.convention = QD_PYTORCH_QUANTIZATION;
    SUCCEEDS(
        qd_fake_quantize_gradient(&context, FLOATS(7, 7.25F), FLOATS(1, 2), &scheme, &range, false, &gradients, &err));
    SAME(&gradients.input, FLOATS(1, 0));
    REFUSES(qd_fake_quantize_gradient(&context, FLOATS(1), FLOATS(1), &scheme, &range, true, &gradients, &err),
            QD_INVALID, "learnable: ");
    REFUSES(qd_fake_quantize_gradient(&context, FLOATS(1), FLOATS(1, 2), &scheme, &range, false, &gradients, &err),
            QD_INVALID, "gradients: has shape [2]");
    REFUSES(qd_fake_quantize_gradient(&context, FLOATS(1), FLOATS(NAN), &scheme, &range, false, &gradients, &err),
            QD_NOT_FINITE, "gradients: the element at [0]");
}

Test(quantize, binary_packs_each_row_from_the_highest_bit)
{
    const float x[] = {1, 0, -0.0F, -1, 1e-45F, 0, 0, 2, 3, -1, -1, -1, -1, -1, -1, -1, 1, -1};
    SUCCEEDS(quantize(onnx("binary"), &(qd_tensor){QD_F32, SHAPE(2, 9), x}, (qd_range){0}));
    SAME(&result.values, (&(qd_tensor){QD_U8, SHAPE(2, 2), (uint8_t[]){0x89, 0x80, 0x01, 0x00}}));
    REFUSES(quantize(onnx("binary"), FLOATS(1, NAN), (qd_range){0}), QD_NOT_FINITE, "[1] is NaN");
    REFUSES(quantize(onnx("binary"), FLOATS(1), (qd_range){.amax = FLOATS(1)}), QD_INVALID, "amax: binary");
    REFUSES(dequantize(onnx("binary"), FLOATS(1), 1), QD_INVALID, "dtype: binary");
}

Test(quantize, an_empty_tensor_keeps_its_shape_and_gets_scale_1)
{
    qd_scheme scheme = onnx("uint8");
    scheme.axis_count = 1;
    SUCCEEDS(quantize(scheme, &(qd_tensor){QD_F16, SHAPE(2, 0, 1UL << 40), NULL}, (qd_range){0}));
    SAME(&result.scale, FLOATS(1, 1));
    SUCCEEDS(qd_dequantize(&context, &result, &output, &err));
    cr_assert(qd_shape_equal(&output.shape, &SHAPE(2, 0, 1UL << 40)));
    SUCCEEDS(quantize(onnx("binary"), &(qd_tensor){QD_F32, SHAPE(1UL << 40, 0), NULL}, (qd_range){0}));
    REFUSES(quantize(scheme, &(qd_tensor){QD_F32, SHAPE(4000000000, 0), NULL}, (qd_range){0}), QD_TOO_LARGE,
            "is empty");
}

Test(quantize, wrong_ranges_are_refused)
{
    const qd_tensor *one = FLOATS(1);
    const struct {
        const char *dtype;
        qd_range range;
        qd_status status;
        const char *words;
    } cases[] = {
        {"int8", {.scale = one, .amax = one}, QD_INVALID, "scale: cannot go with amax"},
        {"int8", {.zero_point = one}, QD_INVALID, "zero_point: needs a scale"},
        {"int8", {.min = one}, QD_INVALID, "max: is missing"},
        {"int8", {.min = FLOATS(2), .max = one}, QD_INVALID, "min: 2 at [0] is above max"},
        {"int8", {.amax = FLOATS(-1)}, QD_INVALID, "amax: -1 at [0] is negative"},
        {"int8", {.amax = FLOATS(1, 2)}, QD_INVALID, "amax: has shape [2]"},
        {"int8", {.scale = FLOATS(0)}, QD_INVALID, "scale: 0 at [0] is not above 0"},
        {"int8", {.scale = FLOATS(NAN)}, QD_NOT_FINITE, "scale: the element at [0] is NaN"},
        {"int4", {.scale = one, .zero_point = FLOATS(8)}, QD_INVALID, "from -8 to 7"},
        {"int8", {.scale = one, .zero_point = VECTOR(QD_F64, double, 1 + 1e-12)}, QD_INVALID, "not a code of int8"},
        {"float8_e5m2", {.scale = one, .zero_point = one}, QD_INVALID, "zero_point: 1 at [0] is not 0"},
        {"uint8", {.min = FLOATS(-FLT_MAX), .max = FLOATS(FLT_MAX)}, QD_NOT_FINITE, "max - min overflows"},
    };
    for (size_t i = 0; i < QD_COUNT(cases); i++)
        REFUSES(quantize(onnx(cases[i].dtype), one, cases[i].range), cases[i].status, cases[i].words);
    REFUSES(quantize(scheme_of("int8", QD_PYTORCH), one, (qd_range){.scale = FLOATS(1e-40F)}), QD_NOT_FINITE,
            "reciprocal");
}

Test(quantize, schemes_that_contradict_themselves_are_refused)
{
    const qd_dtype int8 = {QD_DTYPE_INT, 8}, float8 = {QD_DTYPE_FLOAT8_E5M2, 8};
    const struct {
        qd_scheme scheme;
        const char *words;
    } cases[] = {
        {{.dtype = {QD_DTYPE_INT, 17}}, "num_bits: 17"},
        {{.dtype = {QD_DTYPE_FLOAT8_E5M2, 4}}, "dtype: "},
        {{.dtype = int8, .is_unsigned = true}, "unsigned: "},
        {{.dtype = int8, .convention = QD_PYTORCH_QUANTIZATION}, "symmetric: "},
        {{.dtype = float8, .convention = QD_PYTORCH_QUANTIZATION, .symmetric = true}, "has no float8_e5m2"},
        {{.dtype = float8}, "symmetric: float8_e5m2"},
        {{.dtype = int8, .axis_count = 2, .block_size = 2}, "block_size: "},
    };
    for (size_t i = 0; i < QD_COUNT(cases); i++)
        REFUSES(quantize(cases[i].scheme, FLOATS(1), (qd_range){0}), QD_INVALID, cases[i].words);
}

Test(quantize, an_unsigned_scheme_refuses_negatives_whatever_the_range)
{
    qd_scheme scheme = onnx("uint8");
    scheme.is_unsigned = true;
    SUCCEEDS(quantize(scheme, FLOATS(-0.0F, 255), (qd_range){0}));
    SAME(&result.values, VECTOR(QD_U8, uint8_t, 0, 255));
    REFUSES(quantize(scheme, FLOATS(1, -2), (qd_range){0}), QD_UNUSABLE, "input: -2 at [1] is negative");
    REFUSES(quantize(scheme, FLOATS(1, -2), (qd_range){.scale = FLOATS(1)}), QD_UNUSABLE, "input: -2 at [1]");
    REFUSES(quantize(scheme, FLOATS(1), (qd_range){.min = FLOATS(-1), .max = FLOATS(1)}), QD_UNUSABLE, "min: -1");
}

Test(quantize, binary_parts_may_end_anywhere_in_a_row)
{
    const qd_scheme scheme = onnx("binary");
    static const size_t widths[] = {3, 13, 64, 1001, 900001};
    context.workers = &three_threads;
    for (size_t i = 0; i < QD_COUNT(widths); i++) {
        const size_t width = widths[i], rows = 1000000 / width, row_bytes = (width + 7) / 8;
        float *x = room(rows * width, sizeof *x);
        uint8_t *expected = room(rows, row_bytes);
        for (size_t at = 0; at < rows * width; at++) {
            x[at] = (float)random_below(&generator, 3) - 1;
            expected[at / width * row_bytes + at % width / 8] |= (uint8_t)((x[at] > 0) << (7 - at % width % 8));
        }
        const qd_tensor input = {QD_F32, SHAPE(rows, width), x};
        SUCCEEDS(quantize(scheme, &input, (qd_range){0}));
        SAME(&result.values, (&(qd_tensor){QD_U8, SHAPE(rows, row_bytes), expected}));
        x[rows * width - 1] = NAN;
        REFUSES(quantize(scheme, &input, (qd_range){0}), QD_NOT_FINITE, "is NaN");
    }
}

Test(quantize, the_first_wrong_code_is_named_on_any_number_of_threads)
{
    int8_t *codes = room(1000000, sizeof *codes);
    codes[612345] = 8;
    codes[999999] = -9;
    const qd_quantized given = {
        .scheme = onnx("int4"), .values = {QD_I8, SHAPE(1000, 1000), codes}, .scale = *FLOATS(1)};
    for (int threaded = 0; threaded < 2; threaded++) {
        context.workers = threaded ? &three_threads : NULL;
        REFUSES(qd_dequantize(&context, &given, &output, &err), QD_UNUSABLE, "8 at [612, 345]");
    }
}

Test(quantize, the_first_fault_is_named_on_any_number_of_threads)
{
    float *x = room(1000000, sizeof *x);
    const qd_tensor input = {QD_F32, SHAPE(1000, 1000), x};
    const qd_scheme scheme = onnx("int4");
    const qd_range range = {.scale = FLOATS(2e38F)};
    for (int threaded = 0; threaded < 2; threaded++) {
        context.workers = threaded ? &three_threads : NULL;
        x[999999] = NAN;
        x[612345] = INFINITY;
        REFUSES(quantize(scheme, &input, (qd_range){0}), QD_NOT_FINITE, "input: the element at [612, 345] is Infinity");
        REFUSES(qd_quantize(&context, &input, &scheme, &range, &(qd_quantize_options){.packed = true}, &result, &err),
                QD_NOT_FINITE, "input: the element at [612, 345] is Infinity");
        x[612345] = FLT_MAX;
        REFUSES(qd_fake_quantize(&context, &input, &scheme, &range, NULL, &output, &err), QD_NOT_FINITE,
                "[612, 345] would give");
        REFUSES(quantize(scheme, &input, range), QD_NOT_FINITE, "[999, 999] is NaN");
    }
}

Test(quantize, only_codes_are_dequantized)
{
    SUCCEEDS(dequantize(onnx("float8_e4m3fn"), VECTOR(QD_F64, double, 0.001953125001, -448), 2));
    SAME(&output, FLOATS(0x1p-8F, -896));
    REFUSES(dequantize(onnx("int4"), VECTOR(QD_I8, int8_t, 7, 8), 1), QD_UNUSABLE, "8 at [1] is not a code of int4");
    REFUSES(dequantize(onnx("int8"), VECTOR(QD_U8, uint8_t, 200), 1), QD_UNUSABLE, "from -128 to 127");
    REFUSES(dequantize(onnx("int8"), VECTOR(QD_F64, double, 3 + 1e-12), 1), QD_UNUSABLE, "not a code");
    REFUSES(dequantize(scheme_of("int8", QD_PYTORCH_QUANTIZATION), VECTOR(QD_I8, int8_t, -128), 1), QD_UNUSABLE,
            "narrow_range");
    REFUSES(dequantize(onnx("float8_e4m3fn"), FLOATS(17), 1), QD_UNUSABLE, "17 at [0] is not a value");
    REFUSES(dequantize(onnx("float8_e4m3fn"), VECTOR(QD_U8, uint8_t, 0, 0x7f), 1), QD_NOT_FINITE, "[1] is NaN");
    REFUSES(dequantize(onnx("float4_e2m1fn"), VECTOR(QD_U8, uint8_t, 16), 1), QD_UNUSABLE, "16 at [0]");
    REFUSES(dequantize(onnx("int8"), VECTOR(QD_I8, int8_t, 1, 100), 1e38F), QD_NOT_FINITE,
            "values: the element at [1]");
}

Test(quantize, packed_bytes_must_match_their_shape)
{
    qd_quantized packed = {onnx("int4"), SHAPE(3), true, *VECTOR(QD_F64, double, 0xe1, 0x07), *FLOATS(1), {0}};
    SUCCEEDS(qd_dequantize(&context, &packed, &output, &err));
    SAME(&output, FLOATS(1, -2, 7));
    packed.scale = *FLOATS(2e38F);
    REFUSES(qd_dequantize(&context, &packed, &output, &err), QD_NOT_FINITE, "[1] would give");
    packed.values = *FLOATS(1, 256);
    REFUSES(qd_dequantize(&context, &packed, &output, &err), QD_UNUSABLE, "256 at [1] is not a byte");
    packed.shape = SHAPE(5);
    REFUSES(qd_dequantize(&context, &packed, &output, &err), QD_INVALID, "3 bytes");
    packed.scheme = onnx("int3");
    REFUSES(qd_dequantize(&context, &packed, &output, &err), QD_INVALID, "packed: only 2- and 4-bit");
}

Test(quantize, arguments_may_point_into_the_result)
{
    SUCCEEDS(quantize(onnx("int8"), FLOATS(254, -4), (qd_range){0}));
    const qd_range reused = {.scale = &result.scale, .zero_point = &result.zero_point};
    SUCCEEDS(qd_quantize(&context, &result.values, &result.scheme, &reused, NULL, &result, &err));
    SAME(&result.values, VECTOR(QD_I8, int8_t, 64, -1));

    qd_gradients gradients = {.input = *FLOATS(3, 5)};
    SUCCEEDS(qd_fake_quantize_gradient(&context, FLOATS(1, 1000), &gradients.input, &result.scheme, &reused, false,
                                       &gradients, &err));
    SAME(&gradients.input, FLOATS(3, 0));
}

Test(quantize, an_empty_tensor_needs_no_data_and_no_range)
{
    const qd_tensor empty = {QD_F16, SHAPE(0, 4), NULL};
    qd_scheme scheme = onnx("int4");
    scheme.block_size = 2;
    SUCCEEDS(qd_quantize(&context, &empty, &scheme, NULL, &(qd_quantize_options){.packed = true}, &result, &err));
    cr_assert(qd_shape_equal(&result.scale.shape, &SHAPE(0, 2)));
    result.scale = (qd_tensor){QD_F32, SHAPE(0), NULL}; /* As JSON gives it back. */
    SUCCEEDS(qd_dequantize(&context, &result, &output, &err));
    cr_assert(qd_shape_equal(&output.shape, &empty.shape));
}
