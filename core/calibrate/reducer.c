#include "core/calibrate/reducer.h"

#include <assert.h>

qd_status qd_batch_layout(const qd_scheme *scheme, const qd_shape *shape, qd_layout *out, qd_error *err)
{
    QD_TRY(qd_scheme_layout(scheme, shape, out, err));
    if (out->groups == 0)
        return qd_fail(err, QD_INVALID, "axis",
                       "keeps a dimension of length 0 in shape %s, which leaves no channel to calibrate; send an empty "
                       "batch with its channels, as in shape [0, 3] for axis=1",
                       qd_shape_text(shape).text);
    return QD_OK;
}

qd_status qd_reducer_begin(qd_reducer *reducer, const qd_calibrator_settings *settings, const qd_shape *shape,
                           const char *field, qd_error *err)
{
    reducer->settings = settings;
    reducer->field = field;
    reducer->taken = 0;
    QD_TRY(qd_batch_layout(&settings->scheme, shape, &reducer->layout, err));
    reducer->sums = NULL;
    if (qd_keeps_sums(settings))
        reducer->sums =
            QD_TRY_NEW(qd_arena_zeroed(reducer->context->arena, reducer->layout.groups, sizeof *reducer->sums, err));
    return qd_extremes_init(reducer->context->arena, reducer->layout.groups, settings->skip_non_finite,
                            &reducer->extremes, err);
}

qd_status qd_reducer_add(qd_reducer *reducer, qd_element element, const void *elements, size_t count, qd_error *err)
{
    assert(count <= reducer->layout.count - reducer->taken);
    if (count == 0)
        return QD_OK;
    const qd_piece piece = {element, elements, reducer->taken, count};
    const qd_status status =
        qd_extremes_add(reducer->context, &reducer->layout, piece, reducer->field, &reducer->extremes, err);
    if (status == QD_NOT_FINITE && !qd_needs_whole_rows(reducer->settings))
        return qd_fail(err, QD_NOT_FINITE, NULL, "%s, or use a calibrator with non_finite=skip", err->detail);
    QD_TRY(status);
    reducer->taken += count;
    if (reducer->sums)
        qd_exact_sums_add(reducer->context->kernels, &reducer->layout, piece, reducer->sums);
    return qd_keeps_histogram(reducer->settings) ? qd_tally_add(reducer->context, &reducer->tally, piece, err) : QD_OK;
}

qd_status qd_reducer_end(qd_reducer *reducer, qd_summary *out, qd_error *err)
{
    assert(reducer->taken == reducer->layout.count);
    *out = (qd_summary){
        .batches = 1,
        .count = reducer->taken - reducer->extremes.skipped,
        .skipped = reducer->extremes.skipped,
        .rank = reducer->layout.shape.rank,
        .channels = reducer->layout.group_shape,
        .min = reducer->extremes.min,
        .max = reducer->extremes.max,
        .sums = reducer->sums,
    };
    if (qd_keeps_moments(reducer->settings))
        out->inputs = reducer->layout.shape.dims[out->rank - 1];
    if (qd_keeps_histogram(reducer->settings))
        QD_TRY(qd_tally_take(reducer->context->arena, &reducer->tally, &out->histogram, err));
    return qd_summary_check_values(reducer->settings, out, reducer->field, err);
}

qd_status qd_reduce(const qd_context *context, const qd_calibrator_settings *settings, const qd_tensor *batch,
                    const char *field, qd_summary *out, qd_error *err)
{
    qd_reducer reducer = {.context = context};
    QD_TRY(qd_reducer_begin(&reducer, settings, &batch->shape, field, err));
    QD_TRY(qd_reducer_add(&reducer, batch->element, batch->data, qd_tensor_count(batch), err));
    return qd_reducer_end(&reducer, out, err);
}
