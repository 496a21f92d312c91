#include "core/calibrate/settings.h"

#include "core/schemes/scheme.h"

qd_calibrator_settings qd_calibrator_settings_default(const qd_scheme *scheme)
{
    return (qd_calibrator_settings){
        .scheme = *scheme, .method = QD_CALIBRATE_MAX, .percentile = 99.99, .averaging_constant = 0.01F};
}

qd_status qd_settings_check(const qd_calibrator_settings *settings, qd_error *err)
{
    const qd_scheme *scheme = &settings->scheme;
    QD_TRY(qd_scheme_check(scheme, err));
    if (scheme->block_size != 0)
        return qd_fail(err, QD_INVALID, "block_size",
                       "a calibrator keeps one range per tensor or per channel, not per block; leave it out");
    if (scheme->dtype.kind == QD_DTYPE_BINARY)
        return qd_fail(err, QD_INVALID, "dtype", "binary has no range to calibrate; quantize to it directly");
    if ((unsigned)settings->method > QD_CALIBRATE_MSE)
        return qd_fail(err, QD_INVALID, "method", "%d is not a qd_calibration_method", (int)settings->method);
    if (!(settings->percentile > 0 && settings->percentile <= 100))
        return qd_fail(err, QD_INVALID, "percentile", "%.10g is out of range; give one above 0 and at most 100",
                       settings->percentile);
    if (!(settings->averaging_constant > 0 && settings->averaging_constant <= 1))
        return qd_fail(err, QD_INVALID, "averaging_constant", "%g is out of range; give one above 0 and at most 1",
                       (double)settings->averaging_constant);
    if (qd_keeps_histogram(settings) && scheme->axis_count > 0)
        return qd_fail(err, QD_INVALID, "axis",
                       "percentile, entropy and mse keep one histogram for the whole tensor; leave axis out, or use "
                       "method=max");
    if (settings->method == QD_CALIBRATE_ENTROPY && qd_dtype_is_float(scheme->dtype))
        return qd_fail(err, QD_INVALID, "method",
                       "entropy needs evenly spaced codes, which %s lacks; use mse or percentile",
                       qd_dtype_name(scheme->dtype));
    return QD_OK;
}

static int axis_at_rank(int axis, size_t rank)
{
    return axis < 0 && rank != QD_UNKNOWN_RANK && axis >= -(int)rank ? axis + (int)rank : axis;
}

static bool keeps_all_axes_of(const qd_scheme *a, const qd_scheme *b, size_t rank)
{
    for (size_t i = 0; i < b->axis_count; i++) {
        bool found = false;
        for (size_t j = 0; j < a->axis_count; j++)
            found |= axis_at_rank(a->axes[j], rank) == axis_at_rank(b->axes[i], rank);
        if (!found)
            return false;
    }
    return true;
}

bool qd_same_axes(const qd_scheme *a, const qd_scheme *b, size_t rank)
{
    return a->axis_count == b->axis_count && keeps_all_axes_of(a, b, rank) && keeps_all_axes_of(b, a, rank);
}

static const char *scheme_difference(const qd_scheme *a, const qd_scheme *b, size_t rank)
{
    if (a->convention != b->convention)
        return "convention";
    if (a->is_unsigned != b->is_unsigned)
        return "unsigned";
    if (a->dtype.kind != b->dtype.kind || a->dtype.bits != b->dtype.bits)
        return "dtype";
    if (a->symmetric != b->symmetric && !a->is_unsigned)
        return "symmetric";
    if (a->narrow_range != b->narrow_range && a->dtype.kind == QD_DTYPE_INT)
        return "narrow_range";
    return qd_same_axes(a, b, rank) ? NULL : "axis";
}

const char *qd_settings_difference(const qd_calibrator_settings *a, const qd_calibrator_settings *b, size_t rank)
{
    if (a->method != b->method)
        return "method";
    if (qd_keeps_histogram(a) && a->percentile != b->percentile)
        return "percentile";
    if (qd_keeps_average(a) && a->averaging_constant != b->averaging_constant)
        return "averaging_constant";
    if (a->skip_non_finite != b->skip_non_finite)
        return "non_finite";
    return scheme_difference(&a->scheme, &b->scheme, rank);
}
