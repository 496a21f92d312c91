/* The public calibrator. Each batch makes a new summary, which replaces the old one only once nothing can fail. */
#include "quantd/calibrator.h"

#include <stdlib.h>

#include "core/calibrate/reducer.h"
#include "core/calibrate/threshold.h"

struct qd_calibrator {
    qd_calibrator_settings settings;
    qd_summary summary;
    qd_arena *arena; /* Holds `summary`. */
};

qd_status qd_calibrator_new(const qd_calibrator_settings *settings, qd_calibrator **out, qd_error *err)
{
    QD_TRY(qd_settings_check_new(settings, err));
    if (qd_keeps_moments(settings))
        return qd_fail(err, QD_INVALID, "method", "moments are collected by qd_moments_new, in quantd/solver.h");
    *out = calloc(1, sizeof **out);
    if (!*out)
        return qd_fail(err, QD_NO_MEMORY, NULL, "there is no memory for a calibrator");
    (*out)->settings = *settings;
    return QD_OK;
}

static qd_status add_summary(qd_calibrator *calibrator, const qd_summary *added, qd_error *err)
{
    qd_arena *fresh = QD_TRY_NEW(qd_arena_new(NULL, err));
    const qd_status status =
        qd_summary_merge(fresh, &calibrator->settings, &calibrator->summary, added, &calibrator->summary, err);
    qd_arena_free(status == QD_OK ? calibrator->arena : fresh);
    if (status == QD_OK)
        calibrator->arena = fresh;
    return status;
}

qd_status qd_calibrator_collect(const qd_context *context, qd_calibrator *calibrator, const qd_tensor *batch,
                                qd_error *err)
{
    qd_arena *arena QD_SCOPED = QD_TRY_NEW(qd_arena_sibling(context->arena, err));
    qd_summary reduced;
    QD_TRY(qd_reduce(&(qd_context){context->kernels, arena, context->workers}, &calibrator->settings, batch, "batch",
                     &reduced, err));
    return add_summary(calibrator, &reduced, err);
}

qd_status qd_calibrator_merge(qd_calibrator *calibrator, const qd_calibrator *other, qd_error *err)
{
    const size_t rank = other->summary.batches > 0 ? other->summary.rank : QD_UNKNOWN_RANK;
    const char *setting = qd_settings_difference(&calibrator->settings, &other->settings, rank, NULL);
    if (setting)
        return qd_fail(err, QD_CONFLICT, setting, "differs between the calibrators; make both from the same settings");
    return add_summary(calibrator, &other->summary, err);
}

qd_status qd_calibrator_range(const qd_context *context, const qd_calibrator *calibrator, qd_range *out, qd_error *err)
{
    if (calibrator->summary.count == 0)
        return qd_fail(err, QD_CONFLICT, NULL, "the calibrator has seen no value; collect a batch first");
    qd_chosen_range *chosen = QD_TRY_NEW(qd_arena_alloc(context->arena, 1, sizeof *chosen, err));
    QD_TRY(qd_choose_range(context, &calibrator->settings, &calibrator->summary, chosen, err));
    *out = qd_range_of(chosen);
    return QD_OK;
}

qd_status qd_calibrator_mean(const qd_context *context, const qd_calibrator *calibrator, qd_tensor *out, qd_error *err)
{
    if (!qd_keeps_sums(&calibrator->settings))
        return qd_fail(err, QD_CONFLICT, "method", "keeps no mean; make the calibrator with QD_CALIBRATE_MEAN");
    if (calibrator->summary.count == 0)
        return qd_fail(err, QD_CONFLICT, NULL, "the calibrator has seen no value; collect a batch first");
    return qd_summary_means(context->arena, &calibrator->summary, out, err);
}

void qd_calibrator_free(qd_calibrator *calibrator)
{
    if (calibrator)
        qd_arena_free(calibrator->arena);
    free(calibrator);
}
