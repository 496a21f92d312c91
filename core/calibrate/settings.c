#include "core/calibrate/settings.h"

qd_calibrator_settings qd_calibrator_settings_default(const qd_scheme *scheme)
{
    return (qd_calibrator_settings){
        .scheme = *scheme, .method = QD_CALIBRATE_MAX, .percentile = 99.99, .averaging_constant = 0.01F};
}

qd_status qd_settings_check(const qd_calibrator_settings *settings, qd_error *err)
{
    const qd_scheme *scheme = &settings->scheme;
    QD_TRY(qd_scheme_check(scheme, err));
    if (qd_dtype_is_block_scaled(scheme->dtype))
        return qd_fail(
            err, QD_INVALID, "dtype",
            "%s takes its block scales from each tensor, so a calibrator has none; leave dtype out here. For "
            "nvfp4's global scale, give the dtype and this session when you quantize",
            qd_dtype_name(scheme->dtype));
    if (scheme->block_size != 0)
        return qd_fail(err, QD_INVALID, "block_size",
                       "a calibrator keeps one range per tensor or per channel, not per block; leave it out");
    if (scheme->dtype.kind == QD_DTYPE_BINARY)
        return qd_fail(err, QD_INVALID, "dtype",
                       "binary has no range to calibrate; leave dtype out here. For its threshold, calibrate with "
                       "method=mean and axis=-1, and give dtype=binary and this session when you quantize");
    if ((unsigned)settings->method >= qd_method_count)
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
    if (qd_keeps_moments(settings) && scheme->axis_count > 0)
        return qd_fail(err, QD_INVALID, "axis", "moments are always of the last dimension's inputs; leave axis out");
    if (qd_needs_whole_rows(settings) && settings->skip_non_finite)
        return qd_fail(err, QD_INVALID, "non_finite",
                       "%s need whole rows, and cannot skip a value; leave this out, and leave such rows out of "
                       "the batch",
                       qd_keeps_sums(settings) ? "means" : "moments");
    if (qd_methods[settings->method].needs_integer_codes && qd_dtype_is_float(scheme->dtype))
        return qd_fail(err, QD_INVALID, "method", "%s needs evenly spaced codes, which %s lacks; use mse or percentile",
                       qd_method_names[settings->method], qd_dtype_name(scheme->dtype));
    return QD_OK;
}

qd_status qd_settings_check_new(const qd_calibrator_settings *settings, qd_error *err)
{
    QD_TRY(qd_settings_check(settings, err));
    /* Whether 0 and -2 are one axis depends on the batch's rank, so the axes pass if any rank suits them. */
    qd_error refusal;
    qd_layout unused;
    for (qd_shape shape = {0}; qd_scheme_layout(&settings->scheme, &shape, &unused, &refusal) != QD_OK;) {
        if (shape.rank == QD_MAX_RANK)
            return qd_fail(err, QD_INVALID, "axis",
                           "%s fits no batch; name each dimension once, with a number from -%d to %d",
                           qd_axes_text(&settings->scheme).text, QD_MAX_RANK, QD_MAX_RANK - 1);
        shape.dims[shape.rank++] = 1;
    }
    return QD_OK;
}

const char *qd_settings_difference(const qd_calibrator_settings *a, const qd_calibrator_settings *b, size_t rank,
                                   qd_label *value)
{
    if (a->method != b->method)
        return qd_differs_in("method", value, "%s", qd_method_names[a->method]);
    if (qd_keeps_histogram(a) && a->percentile != b->percentile)
        return qd_differs_in("percentile", value, "%.15g", a->percentile);
    if (qd_keeps_average(a) && a->averaging_constant != b->averaging_constant)
        return qd_differs_in("averaging_constant", value, "%.7g", (double)a->averaging_constant);
    if (a->skip_non_finite != b->skip_non_finite)
        return qd_differs_in("non_finite", value, a->skip_non_finite ? "skip" : "error");
    const qd_quant_format ours = qd_format_of(&a->scheme), theirs = qd_format_of(&b->scheme);
    return qd_format_difference(&ours, &theirs, rank, value);
}
