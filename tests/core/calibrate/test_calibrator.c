#include "tests/core/calibrate/fixture.h"

TestSuite(calibrator, .init = open_context, .fini = close_context);

static qd_calibrator *make(const qd_calibrator_settings *settings)
{
    qd_calibrator *calibrator = NULL;
    MUST(qd_calibrator_new(settings, &calibrator, &err));
    return calibrator;
}

static qd_status collect(qd_calibrator *calibrator, size_t n, const float *x)
{
    const qd_tensor batch = vector(n, x);
    return qd_calibrator_collect(&context, calibrator, &batch, &err);
}

static qd_range range_of(const qd_calibrator *calibrator)
{
    qd_range range;
    MUST(qd_calibrator_range(&context, calibrator, &range, &err));
    return range;
}

static float element(const qd_tensor *tensor, size_t index)
{
    return ((const float *)tensor->data)[index];
}

Test(calibrator, its_range_quantizes)
{
    const qd_calibrator_settings settings = settings_for(QD_CALIBRATE_MAX);
    qd_calibrator *calibrator = make(&settings);
    qd_range range;
    cr_assert_eq(qd_calibrator_range(&context, calibrator, &range, &err), QD_CONFLICT);
    MUST(collect(calibrator, 2, (float[]){1, -254}));
    MUST(collect(calibrator, 1, (float[]){7}));

    range = range_of(calibrator);
    qd_calibrator_free(calibrator);
    const qd_tensor input = vector(3, (const float[]){4, -254, 1000});
    qd_quantized out;
    MUST(qd_quantize(&context, &input, &settings.scheme, &range, NULL, &out, &err));
    cr_assert_arr_eq(out.values.data, ((int8_t[]){2, -127, 127}), 3);
}

Test(calibrator, a_refused_batch_changes_nothing)
{
    qd_calibrator_settings settings = settings_for(QD_CALIBRATE_MAX);
    settings.scheme = qd_scheme_default((qd_dtype){QD_DTYPE_UINT, 8}, QD_ONNX);
    settings.scheme.is_unsigned = true;
    settings.scheme.axis_count = 1;
    qd_calibrator *calibrator = make(&settings);
    MUST(collect(calibrator, 2, (float[]){1, 2}));
    cr_assert_eq(collect(calibrator, 2, (float[]){9, NAN}), QD_NOT_FINITE);
    cr_assert_eq(collect(calibrator, 2, (float[]){9, -1}), QD_UNUSABLE);
    cr_assert_eq(collect(calibrator, 3, (float[]){9, 9, 9}), QD_CONFLICT);
    const qd_range range = range_of(calibrator);
    cr_assert(element(range.max, 0) == 1 && element(range.max, 1) == 2);
    qd_calibrator_free(calibrator);
}

Test(calibrator, two_halves_merge_into_the_whole)
{
    enum { COUNT = 5000, HALF = 1234 };
    static float x[COUNT];
    test_random random = {1};
    for (size_t i = 0; i < COUNT; i++)
        x[i] = random_gaussian(&random) * random_gaussian(&random);

    for (qd_calibration_method method = QD_CALIBRATE_PERCENTILE; method <= QD_CALIBRATE_MSE; method++) {
        qd_calibrator_settings settings = settings_for(method);
        settings.scheme.dtype.bits = 4;
        qd_calibrator *whole = make(&settings), *first = make(&settings), *second = make(&settings);
        MUST(collect(whole, COUNT, x));
        MUST(collect(first, HALF, x));
        MUST(collect(second, COUNT - HALF, x + HALF));
        MUST(qd_calibrator_merge(second, first, &err));
        const qd_range want = range_of(whole), got = range_of(second);
        cr_assert(element(got.min, 0) == element(want.min, 0) && element(got.max, 0) == element(want.max, 0));
        qd_calibrator_free(whole);
        qd_calibrator_free(first);
        qd_calibrator_free(second);
    }
}

Test(calibrator, averages_merge_only_into_nothing)
{
    qd_calibrator_settings settings = settings_for(QD_CALIBRATE_MOVING_AVERAGE);
    settings.averaging_constant = 0.25F;
    qd_calibrator *full = make(&settings), *copy = make(&settings);
    settings.averaging_constant = 0.5F;
    qd_calibrator *other = make(&settings);
    MUST(collect(full, 2, (float[]){-4, 8}));
    MUST(collect(full, 2, (float[]){0, 16}));

    MUST(qd_calibrator_merge(copy, full, &err));
    cr_assert_eq(qd_calibrator_merge(copy, full, &err), QD_CONFLICT);
    cr_assert_eq(qd_calibrator_merge(other, full, &err), QD_CONFLICT);
    const qd_range range = range_of(copy);
    cr_assert(element(range.min, 0) == -3 && element(range.max, 0) == 10);
    qd_calibrator_free(full);
    qd_calibrator_free(copy);
    qd_calibrator_free(other);
}

Test(calibrator, its_mean_is_a_threshold_for_bits)
{
    const qd_calibrator_settings settings = settings_for(QD_CALIBRATE_MEAN), plain = settings_for(QD_CALIBRATE_MAX);
    qd_calibrator *calibrator = make(&settings), *other = make(&settings), *without_mean = make(&plain);
    qd_tensor mean, bits;
    cr_assert_eq(qd_calibrator_mean(&context, calibrator, &mean, &err), QD_CONFLICT);
    MUST(collect(without_mean, 1, (float[]){1}));
    cr_assert_eq(qd_calibrator_mean(&context, without_mean, &mean, &err), QD_CONFLICT);

    MUST(collect(calibrator, 2, (float[]){1e30F, 5}));
    MUST(collect(other, 2, (float[]){3, -1e30F}));
    MUST(qd_calibrator_merge(calibrator, other, &err));
    MUST(qd_calibrator_mean(&context, calibrator, &mean, &err));
    qd_calibrator_free(calibrator);
    qd_calibrator_free(other);
    qd_calibrator_free(without_mean);
    cr_assert_eq(element(&mean, 0), 2);

    const qd_tensor input = vector(4, (float[]){3, 2, 1, 4});
    MUST(qd_binarize(&context, &input, &mean, &bits, &err));
    cr_assert_eq(*(const uint8_t *)bits.data, 0x90);
}
