#include "core/calibrate/stored.h"

#include "tests/core/calibrate/fixture.h"

TestSuite(stored, .init = open_context, .fini = close_context);

/* Format 1, spelt out: stores hold these bytes for ever. A frozen int8 percentile of 50, after the batch 0, 1, 1, -2.
 */
static const uint8_t header_bytes[] = {
    1, 0, 8, 0, 2, 33, 0, /* 50.0 */ 0, 0, 0, 0, 0, 0, 0x49, 0x40, /* 0.5F */ 0, 0, 0, 0x3F,
};
static const uint8_t state_bytes[] = {
    1,
    4,
    0,
    1,
    /* -2 */ 0,
    0,
    0,
    0xC0,
    /* 1 */ 0,
    0,
    0x80,
    0x3F,
    1,
    2,
    /* 0x7F00 */ 0x80,
    0xFE,
    0x01,
    2,
    /* 0x18000 - 0x7F00 */ 0x80,
    0x82,
    0x04,
    1,
};

static qd_status decode(qd_bytes header, qd_bytes state, qd_stored_calibrator *out)
{
    return qd_calibrator_decode(context.arena, header, &state, out, &err);
}

static void expect_encoding(const qd_stored_calibrator *calibrator)
{
    qd_bytes header, state;
    MUST(qd_calibrator_encode(context.arena, calibrator, &header, &state, &err));
    cr_assert(header.size == sizeof header_bytes && state.size == sizeof state_bytes);
    cr_assert_arr_eq(header.data, header_bytes, header.size);
    cr_assert_arr_eq(state.data, state_bytes, state.size);
}

Test(stored, format_1_is_written_and_read)
{
    qd_stored_calibrator made = {.settings = settings_for(QD_CALIBRATE_PERCENTILE), .frozen = true}, read;
    made.settings.percentile = 50;
    made.settings.averaging_constant = 0.5F;
    const qd_tensor batch = vector(4, (const float[]){0, 1, 1, -2});
    MUST(qd_reduce(&context, &made.settings, &batch, NULL, &made.summary, &err));
    expect_encoding(&made);

    MUST(decode((qd_bytes){header_bytes, sizeof header_bytes}, (qd_bytes){state_bytes, sizeof state_bytes}, &read));
    expect_encoding(&read);
}

Test(stored, cut_bytes_and_later_formats_are_refused)
{
    const qd_bytes header = {header_bytes, sizeof header_bytes}, state = {state_bytes, sizeof state_bytes};
    qd_stored_calibrator read;
    for (size_t size = 0; size < header.size; size++)
        cr_assert_eq(decode((qd_bytes){header.data, size}, state, &read), QD_INTERNAL);
    for (size_t size = 0; size < state.size; size++)
        cr_assert_eq(decode(header, (qd_bytes){state.data, size}, &read), QD_INTERNAL);
    cr_assert_eq(decode((qd_bytes){(const uint8_t[]){4}, 1}, state, &read), QD_CONFLICT);
}

Test(stored, what_a_newer_release_has_appended_is_not_called_damaged)
{
    enum { VERSION, DTYPE_KIND, BITS, CONVENTION, METHOD, FLAGS };
    const qd_bytes state = {state_bytes, sizeof state_bytes};
    for (size_t place = VERSION; place <= FLAGS; place++) {
        uint8_t header[sizeof header_bytes];
        memcpy(header, header_bytes, sizeof header);
        header[place] = 100;
        qd_stored_calibrator read;
        cr_assert_eq(decode((qd_bytes){header, sizeof header}, state, &read),
                     place == BITS ? QD_INTERNAL : QD_CONFLICT);
        cr_assert_not_null(strstr(err.detail, place == BITS ? "damaged" : "newer quantd"), "%s", err.detail);
    }
}

Test(stored, axes_that_fit_no_batch_are_refused_when_new_and_open_when_stored)
{
    const struct {
        int axes[2];
        qd_status status;
    } cases[] = {{{0, 0}, QD_INVALID},   {{-1, -1}, QD_INVALID}, {{0, 16}, QD_INVALID}, {{-17, 0}, QD_INVALID},
                 {{15, -1}, QD_INVALID}, {{0, -2}, QD_OK},       {{0, -1}, QD_OK},      {{15, -16}, QD_OK}};
    for (size_t i = 0; i < QD_COUNT(cases); i++) {
        qd_stored_calibrator made = {.settings = settings_for(QD_CALIBRATE_MAX)}, read;
        made.settings.scheme.axis_count = 2;
        memcpy(made.settings.scheme.axes, cases[i].axes, sizeof cases[i].axes);
        qd_calibrator *calibrator = NULL;
        cr_assert_eq(qd_calibrator_new(&made.settings, &calibrator, &err), cases[i].status, "case %zu", i);
        qd_calibrator_free(calibrator);

        qd_bytes header, state;
        MUST(qd_calibrator_encode(context.arena, &made, &header, &state, &err));
        MUST(decode(header, state, &read));
        cr_assert_arr_eq(read.settings.scheme.axes, cases[i].axes, sizeof cases[i].axes);
    }
}

Test(stored, a_million_gaussian_values_take_under_20_kilobytes)
{
    enum { COUNT = 1 << 20 };
    static float x[COUNT];
    test_random random = {3};
    for (size_t i = 0; i < COUNT; i++)
        x[i] = random_gaussian(&random);
    qd_stored_calibrator made = {.settings = settings_for(QD_CALIBRATE_MSE)};
    const qd_tensor batch = vector(COUNT, x);
    qd_bytes header, state;
    MUST(qd_reduce(&context, &made.settings, &batch, NULL, &made.summary, &err));
    MUST(qd_calibrator_encode(context.arena, &made, &header, &state, &err));
    cr_assert_lt(header.size + state.size, 20000);
}
