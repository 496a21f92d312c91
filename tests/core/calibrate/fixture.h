/* What the calibration tests share. Criterion runs each test in a process of its own. */
#ifndef QD_TESTS_CORE_CALIBRATE_FIXTURE_H
#define QD_TESTS_CORE_CALIBRATE_FIXTURE_H

#include <criterion/criterion.h>

#include "core/calibrate/reducer.h"
#include "tests/support/random.h"

static qd_context context;
static qd_error err;

#define MUST(call) cr_assert_eq((call), QD_OK, "%s", err.detail)

static inline void open_context(void)
{
    context = (qd_context){.kernels = qd_kernels_best(), .arena = qd_arena_new(NULL, &err)};
    cr_assert_not_null(context.arena);
}

static inline void close_context(void)
{
    qd_arena_free(context.arena);
}

static inline qd_calibrator_settings settings_for(qd_calibration_method method)
{
    const qd_scheme scheme = qd_scheme_default((qd_dtype){QD_DTYPE_INT, 8}, QD_ONNX);
    qd_calibrator_settings settings = qd_calibrator_settings_default(&scheme);
    settings.method = method;
    return settings;
}

static inline qd_tensor vector(size_t n, const float *x)
{
    return (qd_tensor){QD_F32, qd_vector_shape(n), x};
}

#endif
