#include "core/dialects/tensorflow.h"

#include "core/convert.h"
#include "core/dialects/support.h"
#include "tests/core/dialects/fixture.h"
#include "tests/support/random.h"

TestSuite(tensorflow, .init = open_context, .fini = close_context);

static qd_tf_ranged quantize(qd_tensor input, float min, float max, qd_tf_scheme scheme)
{
    qd_tf_ranged out;
    ASSERT_OK(qd_tf_quantize(&context, &(qd_tf_ranged){input, SCALAR(min), SCALAR(max)}, &scheme, &out, &error));
    return out;
}

Test(tensorflow, each_mode_breaks_ties_its_own_way)
{
    const qd_tensor ties = FLOATS(-2.5F, -0.5F, 0.5F, 2.5F);
    ASSERT_SAME(quantize(ties, -128, 127, (qd_tf_scheme){.type = QD_TF_QUINT8}).values,
                VECTOR_OF(QD_U8, uint8_t, 126, 128, 129, 131));
    ASSERT_SAME(quantize(ties, -128, 127, (qd_tf_scheme){.type = QD_TF_QUINT8, .mode = QD_TF_MIN_FIRST}).values,
                VECTOR_OF(QD_U8, uint8_t, 125, 127, 129, 131));
    ASSERT_SAME(quantize(ties, -128, 127, (qd_tf_scheme){.type = QD_TF_QINT8}).values,
                VECTOR_OF(QD_I8, int8_t, -3, -1, 1, 3));
    const qd_tf_scheme to_even = {.type = QD_TF_QINT8, .mode = QD_TF_SCALED, .round_mode = QD_TF_HALF_TO_EVEN};
    ASSERT_SAME(quantize(ties, -128, 127, to_even).values, VECTOR_OF(QD_I8, int8_t, -2, 0, 0, 2));
}

Test(tensorflow, qint32_saturates)
{
    const qd_tensor ends = FLOATS(-5, 5);
    ASSERT_SAME(quantize(ends, -1, 1, (qd_tf_scheme){.type = QD_TF_QINT32}).values,
                VECTOR_OF(QD_I32, int32_t, INT32_MIN, INT32_MAX));
    ASSERT_SAME(quantize(ends, -1, 1, (qd_tf_scheme){.type = QD_TF_QINT32, .mode = QD_TF_MIN_FIRST}).values,
                VECTOR_OF(QD_I32, int32_t, INT32_MIN, 2147483520));
}

Test(tensorflow, subnormals_that_ordinary_ranges_meet_count_as_zero)
{
    const qd_tf_ranged codes = quantize(FLOATS(0), -1, 0, (qd_tf_scheme){.mode = QD_TF_SCALED, .narrow_range = true});
    ASSERT_SAME(codes.values, VECTOR_OF(QD_U8, uint8_t, 0));
    ASSERT_SAME(codes.min, SCALAR(0));

    const qd_tf_ranged inputs = {FLOATS(-1e-38F, -2e-38F), SCALAR(0), SCALAR(1)};
    qd_tf_ranged out;
    ASSERT_OK(
        qd_tf_fake_quant_gradient(&context, &FLOATS(1, 1), &inputs, &(qd_tf_fake_scheme){.num_bits = 8}, &out, &error));
    ASSERT_SAME(out.values, FLOATS(1, 0));
}

Test(tensorflow, one_channel_reports_scalars_and_any_negative_axis_wraps)
{
    const qd_tf_ranged input = {{QD_F32, {2, {2, 1}}, (float[]){1, 2}}, FLOATS(1), FLOATS(255)};
    const qd_tf_scheme scheme = {.mode = QD_TF_MIN_FIRST, .has_axis = true, .axis = INT64_MIN + 1};
    qd_tf_ranged out;
    ASSERT_OK(qd_tf_quantize(&context, &input, &scheme, &out, &error));
    ASSERT_SAME(out.min, SCALAR(0));
    ASSERT_SAME(out.max, SCALAR(255));
}

enum { SWEEP = 301 };

static void check_round_trip(qd_tf_scheme scheme, float min, float max)
{
    float x[SWEEP];
    for (size_t i = 0; i < SWEEP; i++)
        x[i] = min + (max - min) * (float)i / (SWEEP - 1);
    const qd_tf_ranged codes = quantize((qd_tensor){QD_F32, qd_vector_shape(SWEEP), x}, min, max, scheme);
    qd_tensor output;
    ASSERT_OK(qd_tf_dequantize(&context, &codes, &scheme, &output, &error));

    double q[SWEEP];
    qd_widen_to_doubles(context.kernels, codes.values.element, SWEEP, codes.values.data, q);
    const float *y = output.data;
    const double width = *(const float *)codes.max.data - *(const float *)codes.min.data;
    const double step = width / (exp2(8.0 * (double)qd_element_size(codes.values.element)) - 1);
    for (size_t i = 0; i < SWEEP; i++) {
        cr_assert(i == 0 || q[i] >= q[i - 1], "type %d, mode %d: codes fall at %zu", scheme.type, scheme.mode, i);
        cr_assert_leq(fabsf(y[i] - x[i]), step / 2 + width * 1e-6, "type %d, mode %d: %g came back as %g", scheme.type,
                      scheme.mode, x[i], y[i]);
    }
}

Test(tensorflow, codes_are_monotonic_and_come_back_within_half_a_step)
{
    test_random random = {1};
    for (int round = 0; round < 150; round++) {
        const qd_tf_scheme scheme = {.type = (qd_tf_type)(round % 5), .mode = (qd_tf_mode)(round % 3)};
        const bool lacks_negatives =
            scheme.mode == QD_TF_SCALED && (scheme.type == QD_TF_QUINT8 || scheme.type == QD_TF_QUINT16);
        const float min = -expf(random_gaussian(&random));
        check_round_trip(scheme, lacks_negatives ? 0 : min, expf(random_gaussian(&random)));
    }
}

Test(tensorflow, concat_interleaves_rows_and_rescales_the_narrower_piece)
{
    const qd_tf_ranged pieces[] = {
        {{QD_U8, {2, {2, 1}}, (uint8_t[]){10, 255}}, SCALAR(0), SCALAR(255)},
        {{QD_U8, {2, {2, 0}}, ""}, SCALAR(0), SCALAR(1)},
        {{QD_F64, {2, {2, 2}}, (double[]){1, 2, 3, 4}}, SCALAR(0), SCALAR(510)},
    };
    qd_tf_ranged out;
    ASSERT_OK(qd_tf_quantized_concat(&context, pieces, QD_COUNT(pieces), QD_TF_QUINT8, 1, &out, &error));
    ASSERT_SAME(out.values, ((qd_tensor){QD_U8, {2, {2, 3}}, (uint8_t[]){5, 1, 2, 128, 3, 4}}));
    ASSERT_SAME(out.max, SCALAR(510));
}

Test(tensorflow, concat_refuses_a_joined_shape_that_overflows)
{
    const qd_tf_ranged piece = {{QD_U8, {2, {SIZE_MAX / 64, 0}}, ""}, SCALAR(0), SCALAR(1)};
    qd_tf_ranged out;
    cr_assert_eq(qd_tf_quantized_concat(&context, (qd_tf_ranged[]){piece, piece}, 2, QD_TF_QUINT8, 0, &out, &error),
                 QD_TOO_LARGE);
}

Test(tensorflow, fake_quant_moves_a_range_to_zero_and_leaves_an_unset_one_at_zero)
{
    const qd_tf_ranged inputs = {{QD_F32, {2, {3, 2}}, (float[]){-1, -1, 1.5F, 2, 4, 9}}, FLOATS(2, 0), FLOATS(5, 0)};
    const qd_tf_fake_scheme scheme = {.kind = QD_TF_VARS_PER_CHANNEL, .num_bits = 2};
    qd_tensor output;
    ASSERT_OK(qd_tf_fake_quant(&context, &inputs, &scheme, &output, &error));
    ASSERT_SAME(output, ((qd_tensor){QD_F32, inputs.values.shape, (float[]){0, 0, 2, 0, 3, 0}}));

    const qd_tensor gradients = {QD_F32, inputs.values.shape, (float[]){-1, 2, 3, 4, 5, 6}};
    qd_tf_ranged out;
    ASSERT_OK(qd_tf_fake_quant_gradient(&context, &gradients, &inputs, &scheme, &out, &error));
    ASSERT_SAME(out.values, ((qd_tensor){QD_F32, inputs.values.shape, (float[]){-0.0F, 2, 3, 4, 0, 6}}));
    ASSERT_SAME(out.min, FLOATS(-1, 0));
    ASSERT_SAME(out.max, FLOATS(5, 0));
}

Test(tensorflow, a_range_of_no_width_has_a_gradient_but_no_levels)
{
    const qd_tf_ranged inputs = {FLOATS(-1, 0, 2), SCALAR(2), SCALAR(2)};
    const qd_tf_fake_scheme scheme = {.kind = QD_TF_VARS, .num_bits = 8};
    qd_tf_ranged out;
    cr_assert_eq(qd_tf_fake_quant(&context, &inputs, &scheme, &out.values, &error), QD_NOT_FINITE);
    const qd_tensor gradients = FLOATS(1, 2, 4);
    ASSERT_OK(qd_tf_fake_quant_gradient(&context, &gradients, &inputs, &scheme, &out, &error));
    ASSERT_SAME(out.values, FLOATS(0, 2, 0));
    ASSERT_SAME(out.max, SCALAR(4));
}
