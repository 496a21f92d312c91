#include "api/calibration/settings_args.h"

#include "core/schemes/scale.h"

static const char *const non_finite_names[] = {[false] = "error", [true] = "skip", NULL};

const qd_field qd_method_fields[] = {
    {QD_FIELD(qd_method_args, method, CHOICE), .choices = qd_method_names, .fallback = "max",
     .help = "How the calibrator chooses its range. percentile, entropy and mse keep a histogram, and take no axis. "
             "moments is for method=gptq of the weights, and mean for the threshold of dtype=binary."},
    {QD_FIELD(qd_method_args, percentile, DOUBLE), .fallback = "99.99",
     .help = "The percentile of magnitudes that method=percentile clips at: above 0, and at most 100."},
    {QD_FIELD(qd_method_args, averaging_constant, FLOAT), .fallback = "0.01",
     .help = "A new batch's weight under method=moving_average: above 0, and at most 1."},
    {QD_FIELD(qd_method_args, track_amax, BOOL), .fallback = "false",
     .help = "Keep each batch's largest magnitude, as amaxs."},
    {QD_FIELD(qd_method_args, non_finite, CHOICE), .choices = non_finite_names, .fallback = "error",
     .help = "Whether NaN and infinities are refused, or left out and counted as skipped."},
    {0},
};

const qd_field qd_settings_fields[] = {
    {QD_FIELD(qd_settings_args, method, GROUP), .fields = qd_method_fields},
    {QD_FIELD(qd_settings_args, scheme, GROUP), .fields = qd_scheme_fields},
    {0},
};

const qd_field qd_reading_fields[] = {
    {QD_FIELD(qd_reading_args, method, CHOICE), .choices = qd_method_names,
     .help = "Read a histogram by this method, in place of the calibrator's own."},
    {QD_FIELD(qd_reading_args, percentile, DOUBLE),
     .help = "Read a histogram at this percentile. Without method, it means method=percentile."},
    {0},
};

/* Overrides `settings` with the parameters that the request gave. Whatever it leaves out of the scheme comes from
 * `base`, or is the default if that is NULL. */
static qd_status apply_args(const qd_settings_args *args, const qd_scheme *base, qd_calibrator_settings *settings,
                            qd_error *err)
{
    const qd_method_args *given = &args->method;
    QD_TRY(qd_scheme_from_args(&args->scheme, base, &settings->scheme, err));
    if (given->method.given)
        settings->method = (qd_calibration_method)given->method.value;
    if (given->percentile.given)
        settings->percentile = given->percentile.value;
    if (given->averaging_constant.given)
        settings->averaging_constant = (float)given->averaging_constant.value;
    if (given->non_finite.given)
        settings->skip_non_finite = given->non_finite.value != 0;
    return QD_OK;
}

/* A request that gives `percentile` but no method, for a calibrator that keeps no histogram, has most likely forgotten
 * the method. Ignoring the parameter would hide that mistake, so it is refused. The same goes for `averaging_constant`
 * and a calibrator that keeps no average. */
static qd_status check_parameters_are_read(const qd_method_args *given, const qd_calibrator_settings *settings,
                                           qd_status refusal, qd_error *err)
{
    const char *method = qd_method_names[settings->method];
    if (!given->method.given && given->percentile.given && !qd_keeps_histogram(settings))
        return qd_fail(err, refusal, "percentile", "is not read by method=%s; use a calibrator with method=percentile",
                       method);
    if (!given->method.given && given->averaging_constant.given && !qd_keeps_average(settings))
        return qd_fail(err, refusal, "averaging_constant",
                       "is not read by method=%s; use a calibrator with method=moving_average", method);
    return QD_OK;
}

qd_status qd_calibrator_from_args(const qd_settings_args *args, qd_stored_calibrator *out, qd_error *err)
{
    *out = (qd_stored_calibrator){
        .settings = qd_calibrator_settings_default(&(qd_scheme){.convention = QD_ONNX}),
        .track_amax = args->method.track_amax.value,
    };
    QD_TRY(apply_args(args, NULL, &out->settings, err));
    QD_TRY(qd_settings_check(&out->settings, err));
    if (out->track_amax && out->settings.scheme.axis_count == QD_MAX_RANK)
        return qd_fail(err, QD_INVALID, "track_amax", "adds a dimension to the channels; keep fewer than %d axes",
                       QD_MAX_RANK);
    return check_parameters_are_read(&args->method, &out->settings, QD_INVALID, err);
}

/* Checks the values that would be wrong for any calibrator, such as a percentile of 200. The client then gets a 400
 * for those, rather than a 409 about differing from what is stored. */
static qd_status check_given_alone(const qd_calibrator_settings *asked, qd_error *err)
{
    qd_calibrator_settings alone = *asked;
    alone.method = QD_CALIBRATE_MAX;
    return qd_settings_check(&alone, err);
}

qd_status qd_check_same_settings(const qd_settings_args *args, const qd_stored_calibrator *stored, size_t rank,
                                 qd_error *err)
{
    qd_calibrator_settings asked = stored->settings;
    QD_TRY(apply_args(args, &stored->settings.scheme, &asked, err));
    QD_TRY(check_given_alone(&asked, err));
    /* A float dtype is read as symmetric whatever it was given, so neither value contradicts it. */
    if (qd_dtype_is_float(asked.scheme.dtype))
        asked.scheme.symmetric = stored->settings.scheme.symmetric;

    qd_label value;
    const char *setting = qd_settings_difference(&stored->settings, &asked, rank, &value);
    if (!setting && args->method.track_amax.given && args->method.track_amax.value != stored->track_amax)
        setting = qd_differs_in("track_amax", &value, stored->track_amax ? "true" : "false");
    if (!setting)
        return check_parameters_are_read(&args->method, &asked, QD_CONFLICT, err);
    const bool by_width = strcmp(setting, "dtype") == 0 && !args->scheme.dtype.given && args->scheme.num_bits.given;
    return qd_fail(err, QD_CONFLICT, by_width ? "num_bits" : setting,
                   "contradicts the calibrator's %s, which is %s; leave it out, use another name, or delete the "
                   "calibrator",
                   setting, value.text);
}

static qd_status apply_reading(const qd_reading_args *reading, qd_calibrator_settings *settings, qd_error *err)
{
    const qd_calibrator_settings stored = *settings;
    if (reading->percentile.given) {
        settings->method = QD_CALIBRATE_PERCENTILE;
        settings->percentile = reading->percentile.value;
    }
    if (reading->method.given)
        settings->method = (qd_calibration_method)reading->method.value;
    QD_TRY(check_given_alone(settings, err));
    if (settings->method == stored.method || (qd_keeps_histogram(&stored) && !qd_keeps_average(settings) &&
                                              !qd_keeps_moments(settings) && !qd_keeps_sums(settings)))
        return QD_OK;
    return qd_fail(err, QD_CONFLICT, reading->method.given ? "method" : "percentile",
                   "%s cannot be read from what method=%s keeps; only a histogram (percentile, entropy, mse) answers "
                   "for other methods, and none for moving_average, moments or mean",
                   qd_method_names[settings->method], qd_method_names[stored.method]);
}

qd_status qd_settings_for_reading(const qd_stored_calibrator *stored, const qd_reading_args *reading,
                                  const qd_scheme_args *scheme, qd_calibrator_settings *out, qd_error *err)
{
    *out = stored->settings;
    /* A float dtype has no zero point, so an asymmetric one has no scale. Its range is still of use, so such a
     * calibrator is taken, and is read as symmetric. */
    out->scheme.symmetric |= qd_dtype_is_float(out->scheme.dtype);
    const qd_scheme own = out->scheme;
    if (reading)
        QD_TRY(apply_reading(reading, out, err));
    if (scheme)
        QD_TRY(qd_scheme_from_args(scheme, &own, &out->scheme, err));
    QD_TRY(qd_settings_check(out, err));
    QD_TRY(qd_check_derivable(&out->scheme, err));
    return qd_summary_check_values(out, &stored->summary, "unsigned", err);
}

void qd_put_settings(qd_value *object, const qd_calibrator_settings *settings, bool track_amax)
{
    qd_put_text(object, "method", qd_method_names[settings->method]);
    if (qd_keeps_histogram(settings))
        qd_put_double(object, "percentile", settings->percentile);
    if (qd_keeps_average(settings))
        qd_put_float(object, "averaging_constant", settings->averaging_constant);
    qd_put_bool(object, "track_amax", track_amax);
    qd_put_text(object, "non_finite", non_finite_names[settings->skip_non_finite]);
    qd_put_scheme(object, &settings->scheme);
}
