#include "core/weights/slab_quantize.h"

#include <math.h>
#include <string.h>

#include "core/convert.h"
#include "core/kernels/kernels.h"
#include "core/schemes/extremes.h"
#include "core/schemes/scale.h"
#include "core/weights/clip_estimate.h"

/* The slab that is being worked on. The context's arena is freed when the slab is done. */
typedef struct slab_work {
    qd_context context;
    size_t index;
    qd_tensor tensor;
    qd_layout layout;
} slab_work;

typedef struct set_work {
    const qd_context *context; /* Its arena is freed when the set is done. */
    const qd_slab_job *job;
    size_t set;
    size_t first_element; /* The index in the tensor at which the set's first slab starts. */
    size_t groups;
    qd_shape group_shape;
    qd_extremes extremes;
    qd_report *report;
    const slab_work *gathered; /* If not NULL, the work is on these few of the set's groups alone. */

    /* The state of the search. `best_ratios` and `least_errors` have one item for each group, and `trials` are the
     * ratios of this round. */
    float *best_ratios;
    double *least_errors;
    const float *trials;
    size_t trial_count;
    double *errors; /* [trial_count, groups] */
} set_work;

typedef qd_status (*slab_step)(set_work *work, const slab_work *slab, qd_error *err);

static qd_status for_each_slab(set_work *work, slab_step step, qd_error *err)
{
    if (work->gathered)
        return step(work, work->gathered, err);
    const qd_slab_job *job = work->job;
    const size_t size = qd_tiling_set_size(job->tiling, work->set);
    for (size_t member = 0; member < size; member++) {
        slab_work slab = {.context = *work->context, .index = qd_tiling_member(job->tiling, work->set, member)};
        const qd_slab place = qd_tiling_slab(job->tiling, slab.index);
        slab.tensor = (qd_tensor){.element = job->element, .shape = place.shape};
        QD_TRY(qd_format_layout(job->format, &place.shape, &slab.layout, err));
        slab.layout.whole = &job->tiling->shape;
        slab.layout.start = place.start;
        QD_TRY(job->read(job->state, slab.index, &slab.tensor.data, err));
        qd_arena *scratch QD_SCOPED = slab.context.arena = qd_arena_sibling(work->context->arena, err);
        QD_TRY(scratch ? step(work, &slab, err) : qd_failure(err));
    }
    return QD_OK;
}

/* Finds the first element of the slab that is not finite, or is negative under an unsigned scheme, and fails with
 * its index in the whole tensor. */
static qd_status refuse_element(const set_work *work, const slab_work *slab, qd_error *err)
{
    qd_tensor floats;
    QD_TRY(qd_tensor_to_floats(&slab->context, &slab->tensor, &floats, err));
    const float *x = floats.data;
    const bool unsigned_only = qd_scheme_refuses_negatives(&work->job->format->scheme);
    size_t i = 0;
    while (i + 1 < slab->layout.count && isfinite(x[i]) && !(unsigned_only && x[i] < 0))
        i++;
    const qd_label index = qd_index_text(slab->layout.whole, slab->layout.start + i);
    if (isfinite(x[i]))
        return qd_fail(err, QD_UNUSABLE, "input",
                       "is negative at %s, which an unsigned scheme cannot hold; use a signed one", index.text);
    return qd_fail(err, QD_NOT_FINITE, "input", "has %s at %s; only finite float32 values can be quantized",
                   isnan(x[i]) ? "a NaN" : "an infinity", index.text);
}

static qd_status extend_extremes(set_work *work, const slab_work *slab, qd_error *err)
{
    const qd_status status =
        qd_extremes_add(&slab->context, &slab->layout, qd_whole_piece(&slab->tensor), "input", &work->extremes, err);
    if (status != QD_OK)
        return status == QD_NOT_FINITE ? refuse_element(work, slab, err) : status;
    if (qd_scheme_refuses_negatives(&work->job->format->scheme))
        for (size_t group = 0; group < work->groups; group++)
            if (work->extremes.min[group] < 0)
                return refuse_element(work, slab, err);
    return QD_OK;
}

/* qd_scaling_for_format for the set's groups. If a scale overflows, the error gives the group's index in the whole
 * tensor, and not in the set. */
static qd_status scale_groups(const set_work *work, qd_arena *arena, const float *min, const float *max,
                              qd_scaling *out, qd_error *err)
{
    const qd_quant_format *format = work->job->format;
    const qd_status status = qd_scaling_for_format(arena, format, work->groups, min, max, out, err);
    if (status != QD_NOT_FINITE)
        return status;
    qd_layout whole;
    QD_TRY(qd_format_layout(format, &work->job->tiling->shape, &whole, err));
    size_t group = 0;
    while (group < work->groups && qd_scaling_for_format(arena, format, 1, min + group, max + group, out, err) == QD_OK)
        group++;
    if (whole.groups > 1)
        qd_prefix_error(err, "in group %zu", qd_layout_patch(&whole, work->first_element, 1).group + group);
    return qd_failure(err);
}

static float trial_ratio(const set_work *work, size_t trial, size_t group)
{
    const float ratio = work->best_ratios[group] * work->trials[trial];
    return ratio < 1 ? ratio : 1;
}

static void add_squared_errors(const slab_work *slab, const float *x, const float *y, double *errors)
{
    for (size_t at = 0; at < slab->layout.count;) {
        const qd_patch patch = qd_layout_patch(&slab->layout, at, slab->layout.count - at);
        for (size_t row = 0; row < patch.rows; row++, at += patch.length) {
            if (patch.strided) {
                for (size_t column = 0; column < patch.length; column++) {
                    const double difference = (double)x[at + column] - y[at + column];
                    errors[patch.group + column] += difference * difference;
                }
            } else {
                qd_report run = {0};
                slab->context.kernels->measure(patch.length, x + at, y + at, &run);
                errors[patch.group + row] += run.noise;
            }
        }
    }
}

/* Sets `y` to what would be read back if the slab were stored with the ranges of one trial. */
static qd_status round_trip(const set_work *work, const slab_work *slab, size_t trial, qd_arena *arena,
                            const qd_tensor *x, float *y, qd_error *err)
{
    float *min = QD_TRY_NEW(qd_arena_alloc(arena, 2 * work->groups, sizeof(*min), err));
    float *max = min + work->groups;
    for (size_t group = 0; group < work->groups; group++) {
        min[group] = work->extremes.min[group] * trial_ratio(work, trial, group);
        max[group] = work->extremes.max[group] * trial_ratio(work, trial, group);
    }
    qd_scaling scaling;
    QD_TRY(scale_groups(work, arena, min, max, &scaling, err));
    /* Stored codes are read back by multiplying with the scale. pytorch_quantization's fake quantization divides
     * instead, so the plan is changed to measure the error that a reader will really get. */
    scaling.plan.step = scaling.plan.divide_by_step ? scaling.scale : scaling.plan.step;
    scaling.plan.divide_by_step = false;
    return qd_plan_fake_quantize(&(qd_plan_job){&slab->context, &scaling.plan, &slab->layout, "input"}, x, y, NULL,
                                 err);
}

static qd_status run_trials(set_work *work, const slab_work *slab, qd_error *err)
{
    qd_tensor x;
    QD_TRY(qd_tensor_to_floats(&slab->context, &slab->tensor, &x, err));
    float *y = QD_TRY_NEW(qd_arena_alloc(slab->context.arena, slab->layout.count, sizeof(*y), err));
    for (size_t trial = 0; trial < work->trial_count; trial++) {
        qd_arena *scratch QD_SCOPED = QD_TRY_NEW(qd_arena_sibling(slab->context.arena, err));
        QD_TRY(round_trip(work, slab, trial, scratch, &x, y, err));
        add_squared_errors(slab, x.data, y, work->errors + trial * work->groups);
    }
    return QD_OK;
}

static qd_status keep_best_trials(set_work *work, const float *trials, size_t count, qd_error *err)
{
    work->trials = trials;
    work->trial_count = count;
    memset(work->errors, 0, count * work->groups * sizeof(*work->errors));
    QD_TRY(for_each_slab(work, run_trials, err));
    for (size_t group = 0; group < work->groups; group++) {
        float best = work->best_ratios[group];
        for (size_t trial = 0; trial < count; trial++) {
            const double error = work->errors[trial * work->groups + group];
            if (error < work->least_errors[group] * QD_CLEAR_WIN) {
                work->least_errors[group] = error;
                best = trial_ratio(work, trial, group);
            }
        }
        work->best_ratios[group] = best;
    }
    return QD_OK;
}

/* Sets `best_ratios`. This defines them: an estimate stands only where it is sure to agree. */
static qd_status search_exactly(set_work *work, qd_error *err)
{
    _Static_assert(QD_COUNT(qd_fine_ratios) <= QD_COUNT(qd_coarse_ratios), "both rounds use the same room");
    qd_arena *arena = work->context->arena;
    work->best_ratios = QD_TRY_NEW(qd_arena_alloc(arena, work->groups, sizeof(*work->best_ratios), err));
    work->least_errors = QD_TRY_NEW(qd_arena_alloc(arena, work->groups, sizeof(*work->least_errors), err));
    work->errors =
        QD_TRY_NEW(qd_arena_alloc(arena, work->groups * QD_COUNT(qd_coarse_ratios), sizeof(*work->errors), err));
    for (size_t group = 0; group < work->groups; group++) {
        work->best_ratios[group] = 1;
        work->least_errors[group] = INFINITY;
    }
    QD_TRY(keep_best_trials(work, qd_coarse_ratios, QD_COUNT(qd_coarse_ratios), err));
    return keep_best_trials(work, qd_fine_ratios, QD_COUNT(qd_fine_ratios), err);
}

/* Copies the `count` groups whose ratio is still 0 into a matrix with a row for each, and searches that. */
static qd_status settle_close_calls(const set_work *work, const slab_work *slab, const float *x, size_t count,
                                    qd_error *err)
{
    qd_arena *arena = slab->context.arena;
    const size_t length = qd_layout_row_length(&slab->layout);
    slab_work gathered = {.context = slab->context};
    set_work few = {.context = &slab->context, .job = work->job, .groups = count, .gathered = &gathered};
    float *rows = QD_TRY_NEW(qd_tensor_new(arena, QD_F32, &(qd_shape){2, {count, length}}, &gathered.tensor, err));
    QD_TRY(qd_layout_init(&gathered.tensor.shape, 1, &(int){0}, 0, &gathered.layout, err));
    QD_TRY(qd_extremes_init(arena, count, false, &few.extremes, err));
    for (size_t group = 0, row = 0; group < work->groups; group++) {
        if (work->best_ratios[group] != 0)
            continue;
        memcpy(rows + row * length, x + group * length, length * sizeof *x);
        few.extremes.min[row] = work->extremes.min[group];
        few.extremes.max[row++] = work->extremes.max[group];
    }
    QD_TRY(search_exactly(&few, err));
    for (size_t group = 0, row = 0; group < work->groups; group++)
        if (work->best_ratios[group] == 0)
            work->best_ratios[group] = few.best_ratios[row++];
    return QD_OK;
}

/* Sets `best_ratios`, for a set of one slab. */
static qd_status search_by_estimates(set_work *work, const slab_work *slab, qd_error *err)
{
    qd_tensor x;
    QD_TRY(qd_tensor_to_floats(&slab->context, &slab->tensor, &x, err));
    work->best_ratios = QD_TRY_NEW(qd_arena_alloc(work->context->arena, work->groups, sizeof(float), err));
    QD_TRY(qd_estimate_ratios(&slab->context, work->job->format, &slab->layout, x.data, &work->extremes,
                              work->best_ratios, err));
    size_t close_calls = 0;
    for (size_t group = 0; group < work->groups; group++)
        close_calls += work->best_ratios[group] == 0;
    return close_calls > 0 ? settle_close_calls(work, slab, x.data, close_calls, err) : QD_OK;
}

static qd_status shrink_extremes(set_work *work, const qd_layout *layout, qd_error *err)
{
    const qd_slab_job *job = work->job;
    if (qd_tiling_set_size(job->tiling, work->set) == 1 && qd_can_estimate_ratios(job->format, layout, &work->extremes))
        QD_TRY(for_each_slab(work, search_by_estimates, err));
    else
        QD_TRY(search_exactly(work, err));
    for (size_t group = 0; group < work->groups; group++) {
        work->extremes.min[group] *= work->best_ratios[group];
        work->extremes.max[group] *= work->best_ratios[group];
    }
    return QD_OK;
}

static qd_status write_codes(set_work *work, const slab_work *slab, qd_error *err)
{
    const qd_scheme *scheme = &work->job->format->scheme;
    qd_arena *arena = slab->context.arena;
    qd_scaling scaling;
    qd_quantized quantized = {.scheme = *scheme, .shape = slab->tensor.shape};
    QD_TRY(scale_groups(work, arena, work->extremes.min, work->extremes.max, &scaling, err));
    QD_TRY(
        qd_scaling_tensors(arena, scheme, &scaling, &work->group_shape, &quantized.scale, &quantized.zero_point, err));
    void *codes = QD_TRY_NEW(qd_tensor_new(arena, scaling.plan.codes, &quantized.shape, &quantized.values, err));
    scaling.plan.after = scaling.zero_point; /* NULL if there are no zero points, so the kernels add nothing. */
    qd_report report;
    QD_TRY(qd_plan_quantize(&(qd_plan_job){&slab->context, &scaling.plan, &slab->layout, "input"}, &slab->tensor, codes,
                            &report, err));
    qd_report_merge(work->report, &report);
    return work->job->write(work->job->state, slab->index, &quantized, err);
}

qd_status qd_quantize_slab_set(const qd_context *context, const qd_slab_job *job, size_t set, qd_report *report,
                               qd_error *err)
{
    qd_arena *scratch QD_SCOPED = QD_TRY_NEW(qd_arena_sibling(context->arena, err));
    /* The work stays on one thread, so that a slab remains in that core's cache from one pass to the next. */
    const qd_context alone = {context->kernels, scratch, NULL};
    const qd_slab first = qd_tiling_slab(job->tiling, qd_tiling_member(job->tiling, set, 0));
    set_work work = {.context = &alone, .job = job, .set = set, .first_element = first.start, .report = report};
    qd_layout layout;
    QD_TRY(qd_format_layout(job->format, &first.shape, &layout, err));
    work.group_shape = layout.group_shape;
    work.groups = layout.groups;
    QD_TRY(qd_extremes_init(scratch, work.groups, false, &work.extremes, err));
    QD_TRY(for_each_slab(&work, extend_extremes, err));
    if (job->method == QD_CLIP_MSE)
        QD_TRY(shrink_extremes(&work, &layout, err));
    return for_each_slab(&work, write_codes, err);
}
