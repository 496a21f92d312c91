#include "core/weights/clip_estimate.h"

#include <math.h>
#include <string.h>

#include "core/kernels/kernels.h"
#include "core/schemes/block_scales.h"
#include "core/schemes/scale.h"

/* A batch is some neighbouring groups, enough to share the cost of deriving a trial's scales, and few enough to stay
 * in the cache through all their trials. */
enum { BATCH_ELEMENTS = 4 * QD_TILE, MOST_BATCH_GROUPS = BATCH_ELEMENTS / QD_SHORT_ROW };

/* Below the largest, not even a float16 scale overflows. Above the smallest, no square that matters underflows. */
static const float largest_magnitude = 0x1p15F, smallest_magnitude = 0x1p-30F;

static const float zeros[MOST_BATCH_GROUPS];

typedef struct batch {
    const qd_kernels *kernels;
    const qd_quant_format *format;
    size_t groups;
    size_t length; /* Each group is padded to a multiple of QD_SHORT_ROW with zeros, which have no error. */
    const float *x, *min, *max;
    float norm[MOST_BATCH_GROUPS];  /* The root of the group's sum of squares. */
    float ratio[MOST_BATCH_GROUPS]; /* The best so far. */
    float least[MOST_BATCH_GROUPS]; /* Its squared error. */
    float next[MOST_BATCH_GROUPS];  /* No other trial of this round has a squared error below this. */
    bool is_close[MOST_BATCH_GROUPS];

    /* The current trial's ratios and squared errors. */
    float tried[MOST_BATCH_GROUPS], errors[MOST_BATCH_GROUPS];
    uint32_t to_read[MOST_BATCH_GROUPS]; /* The groups that the kernel is given. */
} batch;

bool qd_can_estimate_ratios(const qd_quant_format *format, const qd_layout *layout, const qd_extremes *extremes)
{
    if (qd_is_block_convention(format->scheme.convention) || !qd_layout_is_rows(layout) ||
        qd_layout_row_length(layout) < QD_HALF_ROW)
        return false;
    int is_large = 0;
    for (size_t group = 0; group < layout->groups; group++)
        is_large |= qd_greater(-extremes->min[group], extremes->max[group]) > largest_magnitude;
    return !is_large;
}

/* A group's sum of squares is its error when 0 is the only code. */
static void begin_batch(batch *own)
{
    for (size_t group = 0; group < own->groups; group++) {
        own->to_read[group] = (uint32_t)group;
        own->ratio[group] = 1;
        own->least[group] = INFINITY;
        own->is_close[group] = qd_greater(-own->min[group], own->max[group]) < smallest_magnitude;
    }
    const qd_plan only_zero = {.factor = own->ratio, .after = zeros};
    own->kernels->row_errors(&only_zero, own->groups, own->to_read, own->length, own->x, own->norm);
    for (size_t group = 0; group < own->groups; group++)
        own->norm[group] = sqrtf(own->norm[group]);
}

/* Sets `errors` to each group's squared error under `scaling`. If clipping its two extremes alone costs more than the
 * best trial did in all, the group is not read, and gets that cost. Nor is one whose ratio has reached `ceiling`. */
static void estimate_errors(batch *own, const qd_scaling *scaling, float ceiling)
{
    float *errors = own->errors;
    const float *scale = scaling->scale, *zero_point = scaling->zero_point ? scaling->zero_point : zeros;
    float reciprocals[MOST_BATCH_GROUPS], sums[MOST_BATCH_GROUPS];
    uint32_t *hopeful = own->to_read, is_hopeful[MOST_BATCH_GROUPS];
    qd_plan plan = scaling->plan;
    plan.factor = reciprocals;
    plan.after = zero_point;
    for (size_t group = 0; group < own->groups; group++) {
        const float above = qd_greater(own->max[group] - (plan.high - zero_point[group]) * scale[group], 0);
        const float below = qd_greater((plan.low - zero_point[group]) * scale[group] - own->min[group], 0);
        errors[group] = above * above + below * below + (own->tried[group] < ceiling ? 0 : INFINITY);
        is_hopeful[group] = errors[group] < own->least[group];
        reciprocals[group] = 1 / scale[group];
    }
    size_t count = 0;
    for (size_t group = 0; group < own->groups; group++) {
        hopeful[count] = (uint32_t)group;
        count += is_hopeful[group];
    }
    own->kernels->row_errors(&plan, count, hopeful, own->length, own->x, sums);
    for (size_t i = 0; i < count; i++)
        errors[hopeful[i]] = sums[i] * (scale[hopeful[i]] * scale[hopeful[i]]);
}

/* Marks the groups whose best trial does not lead by more than both estimates may be off.
 *
 * Let u be 2^-24, the most that one float32 operation is off by, relative to its result. An element's true error is its
 * distance from the nearest value that a code stands for. The exact search is within 8 u |x| of that: it scales x to
 * within 3 u, which may choose a code that is farther by twice as much, and rounds a value of at most 2 |x|. An
 * estimate is within 2 u |x|. So the roots of their sums of squares differ by at most 10 u times the group's norm.
 * Besides, the estimate's sum is off by u for each term of one of its partial sums, and by a few more for the other
 * steps. */
static void mark_close_calls(batch *own)
{
    const float u = 0x1p-24F, terms = (float)own->length / QD_SHORT_ROW;
    const float share = (float)QD_CLEAR_WIN - (terms + 16) * u;
    for (size_t group = 0; group < own->groups; group++) {
        const float lead = sqrtf(own->next[group]) * share - sqrtf(own->least[group]);
        own->is_close[group] |= !(lead > 2 * 11 * u * own->norm[group]);
    }
}

/* Tries the best ratio so far times each of `trials`, if that is below `ceiling`. */
static qd_status run_round(batch *own, qd_arena *arena, const float *trials, size_t count, float ceiling, qd_error *err)
{
    const size_t groups = own->groups;
    float base[MOST_BATCH_GROUPS];
    for (size_t group = 0; group < groups; group++) {
        base[group] = own->ratio[group];
        own->next[group] = INFINITY;
    }
    for (size_t trial = 0; trial < count; trial++) {
        float min[MOST_BATCH_GROUPS], max[MOST_BATCH_GROUPS];
        for (size_t group = 0; group < groups; group++) {
            own->tried[group] = qd_lesser(base[group] * trials[trial], 1);
            min[group] = own->min[group] * own->tried[group];
            max[group] = own->max[group] * own->tried[group];
        }
        qd_scaling scaling;
        QD_TRY(qd_scaling_for_format(arena, own->format, groups, min, max, &scaling, err));
        estimate_errors(own, &scaling, ceiling);
        for (size_t group = 0; group < groups; group++) {
            const float error = own->errors[group], least = own->least[group];
            const float tried = own->tried[group], best = own->ratio[group];
            own->ratio[group] = error < least ? tried : best;
            own->next[group] = qd_lesser(qd_greater(error, least), own->next[group]);
            own->least[group] = qd_lesser(error, least);
        }
    }
    mark_close_calls(own);
    return QD_OK;
}

static qd_status estimate_batch(batch *own, const qd_arena *arena, float *ratios, qd_error *err)
{
    qd_arena *scratch QD_SCOPED = QD_TRY_NEW(qd_arena_sibling(arena, err));
    begin_batch(own);
    QD_TRY(run_round(own, scratch, qd_coarse_ratios, QD_COUNT(qd_coarse_ratios), INFINITY, err));
    /* The first round has tried 1, and a trial cannot beat itself or one that beat it. */
    QD_TRY(run_round(own, scratch, qd_fine_ratios, QD_COUNT(qd_fine_ratios), 1, err));
    for (size_t group = 0; group < own->groups; group++)
        ratios[group] = own->is_close[group] ? 0 : own->ratio[group];
    return QD_OK;
}

qd_status qd_estimate_ratios(const qd_context *context, const qd_quant_format *format, const qd_layout *layout,
                             const float *x, const qd_extremes *extremes, float *ratios, qd_error *err)
{
    const size_t length = qd_layout_row_length(layout);
    batch own = {context->kernels, format, .length = qd_divide_up(length, QD_SHORT_ROW) * QD_SHORT_ROW};
    const size_t at_once = qd_max_size(1, BATCH_ELEMENTS / own.length);
    float *padded = NULL;
    if (own.length > length)
        padded = QD_TRY_NEW(qd_arena_zeroed(context->arena, at_once * own.length, sizeof *padded, err));
    for (size_t first = 0; first < layout->groups; first += at_once) {
        own.groups = qd_min_size(at_once, layout->groups - first);
        for (size_t group = 0; padded && group < own.groups; group++)
            memcpy(padded + group * own.length, x + (first + group) * length, length * sizeof *x);
        own.x = padded ? padded : x + first * length;
        own.min = extremes->min + first;
        own.max = extremes->max + first;
        QD_TRY(estimate_batch(&own, context->arena, ratios + first, err));
    }
    return QD_OK;
}
