#include "core/dialects/oneflow.h"

#include <math.h>

#include "tests/core/dialects/fixture.h"

TestSuite(oneflow, .init = open_context, .fini = close_context);

static const qd_oneflow_scheme symmetric = {.bits = 8};
static const qd_oneflow_scheme affine = {.bits = 8, .affine = true};
static const qd_oneflow_scheme cambricon = {.formula = QD_ONEFLOW_CAMBRICON, .bits = 8};

static qd_tensor codes_of(qd_tensor input, const qd_oneflow_scheme *scheme, qd_tensor scale, qd_tensor zero_point)
{
    qd_tensor codes;
    ASSERT_OK(
        qd_oneflow_quantize(&context, &input, scheme, &(qd_oneflow_scales){scale, zero_point}, true, &codes, &error));
    return codes;
}

static qd_oneflow_scales observed(qd_tensor input, const qd_oneflow_scheme *scheme)
{
    qd_oneflow_scales scales;
    ASSERT_OK(qd_oneflow_min_max_observer(&context, &input, scheme, true, &scales, &error));
    return scales;
}

Test(oneflow, symmetric_codes_use_the_lowest_one_and_no_zero_point)
{
    ASSERT_SAME(codes_of(FLOATS(-3e38F, 1.25F, 3e38F), &symmetric, FLOATS(0.5F), FLOATS(7)), FLOATS(-128, 2, 127));
}

Test(oneflow, the_zero_point_wraps_to_a_byte_and_is_added_before_rounding)
{
    ASSERT_SAME(codes_of(FLOATS(0.5F, 0.5F, 0.5F, 0.5F), &affine, FLOATS(1, 1, 1, 1), FLOATS(1, -255, 2.5F, 1e30F)),
                FLOATS(2, 2, 4, 0));
}

Test(oneflow, cambricon_truncates_the_first_shift_and_uses_it_for_all)
{
    ASSERT_SAME(codes_of(FLOATS(3, 5), &cambricon, FLOATS(-1.9F, 500), FLOATS(0, 0)), FLOATS(6, 10));
}

Test(oneflow, cambricon_takes_the_float_below_256_for_256)
{
    ASSERT_SAME(observed(FLOATS(nextafterf(256, 0)), &cambricon).scale, FLOATS(2));
    ASSERT_SAME(observed(FLOATS(-255.9F), &cambricon).scale, FLOATS(1));
}

Test(oneflow, the_two_observers_round_a_zero_point_differently)
{
    const qd_tensor input = FLOATS(-2.5F, 252.5F);
    ASSERT_SAME(observed(input, &affine).zero_point, FLOATS(2));

    const qd_oneflow_schedule schedule = {true, FLOATS(0), 1, 0.95F};
    qd_oneflow_average average = {FLOATS(0), FLOATS(0)};
    qd_oneflow_scales scales;
    ASSERT_OK(qd_oneflow_moving_average_observer(&context, &input, &affine, &schedule, &average, &scales, &error));
    ASSERT_SAME(scales.zero_point, FLOATS(3));
}

Test(oneflow, the_average_starts_at_the_first_batch_and_stops_after_its_last_step)
{
    const float batches[] = {-8, 16, 100}, averages[] = {8, 10, 10};
    qd_oneflow_average average = {FLOATS(0), FLOATS(0)};
    for (size_t step = 0; step < QD_COUNT(batches); step++) {
        const qd_oneflow_schedule schedule = {true, FLOATS((float)step), 1, 0.75F};
        qd_oneflow_scales scales;
        ASSERT_OK(qd_oneflow_moving_average_observer(&context, &SCALAR(batches[step]), &symmetric, &schedule, &average,
                                                     &scales, &error));
        ASSERT_SAME(average.moving_max, FLOATS(averages[step]));
        ASSERT_SAME(average.moving_min, FLOATS(averages[step]));
        ASSERT_SAME(scales.scale, FLOATS(averages[step] / 127));
    }
}
