#include "core/solver/scale_search.h"

#include <float.h>
#include <math.h>

#include "core/schemes/block_scales.h"
#include "core/schemes/scale.h"

enum { GROUPS = QD_SHORT_ROW, EVEN_TRIALS = 32, CLIPPING_TRIALS = 16, LONG_GROUP = 128 };

/* The scales of a block-scaled dtype are coarse, so a few trials meet every one that is worth trying. */
static void plan_block_trials(qd_scale_search *search)
{
    /* Each trial says at which code the block's largest weight should land. For nvfp4 that runs from 3.6 to 7.9, in
     * steps of a sixteenth, the least by which two E4M3 scales differ. It starts below 4 because there is no code
     * between 4 and 6. An MX scale is a power of two, so it has three trials, each with half the scale of the last. */
    const bool is_mx = qd_dtype_is_mx(search->format->scheme.dtype);
    search->trial_count = is_mx ? 3 : 14;
    search->steps[0] = search->codes.high * (is_mx ? (float)M_SQRT1_2 : 0.6F);
    for (size_t trial = 1; trial < search->trial_count; trial++)
        search->steps[trial] = search->steps[trial - 1] * (is_mx ? 2 : 1.0625F);
}

qd_scale_search qd_scale_search_for(const qd_quant_format *format, bool signed_scales, size_t group_length)
{
    const qd_scheme *scheme = &format->scheme;
    qd_scale_search search = {
        .codes = qd_scheme_codes(scheme),
        .format = format,
        .is_block_scaled = qd_dtype_is_block_scaled(scheme->dtype),
        .is_symmetric = scheme->symmetric,
        .signed_scales = signed_scales,
        .zero_point = scheme->symmetric ? qd_symmetric_zero_point(scheme) : 0,
        .trial_count = EVEN_TRIALS,
    };
    if (search.is_block_scaled) {
        plan_block_trials(&search);
        return search;
    }
    /* A trial is the number of code steps that a group's largest magnitude is to span. At `reach` steps it lands on the
     * end of the codes; fewer leave codes unused, and more clip it. A signed scale puts that weight on the negative
     * side, which has one more code, so for int4 `reach` is then 8 and the trials run from 6.5 to 10. With more bits
     * clipping pays less, so the trials lie relatively closer together. A float dtype's values repeat their pattern
     * with each doubling, so its trials cover one doubling. In an asymmetric scheme the steps span max - min, so there
     * are twice as many. */
    const float reach = signed_scales ? -search.codes.low : (search.codes.high - search.codes.low) / 2;
    const float spread = exp2f((float)(scheme->dtype.bits - 4) / 2);
    const bool is_float = qd_dtype_is_float(scheme->dtype);
    const float fewest = is_float ? 0.55F * reach : fmaxf(reach - 1.5F * spread, 0.75F);
    const float most = is_float ? 1.1F * reach : reach + 2 * spread;
    const float sides = scheme->symmetric ? 1 : 2;
    for (size_t trial = 0; trial < EVEN_TRIALS; trial++)
        search.steps[trial] = sides * (fewest + (most - fewest) * (float)trial / (EVEN_TRIALS - 1));

    /* A long group may have a far outlier, and with few codes even a near one is worth clipping hard. These further
     * trials, at growing intervals, shrink the scale to about a tenth of the smallest one above. */
    if (!is_float && (group_length > LONG_GROUP || scheme->dtype.bits < 4))
        search.trial_count += CLIPPING_TRIALS;
    for (size_t trial = EVEN_TRIALS; trial < search.trial_count; trial++)
        search.steps[trial] = search.steps[trial - 1] * (1 + 0.02F * (float)(trial - EVEN_TRIALS + 1));

    /* Weights that were quantized before are multiples of their old scale. These last trials can find that scale again,
     * by putting the largest weight exactly on the last code. */
    search.steps[search.trial_count++] = sides * reach;
    if (scheme->symmetric && !is_float)
        search.steps[search.trial_count++] = search.codes.high - search.zero_point;
    return search;
}

/* A group's extent, which a trial divides by its steps to get a scale. If the scheme is asymmetric it is max - min, of
 * a range that includes 0. Otherwise it is the largest magnitude, negated where the scale is to be negative. */
static float extent_of(const qd_scale_search *search, float min, float max)
{
    if (!search->is_symmetric)
        return max - min;
    if (max > -min)
        return search->signed_scales ? -max : max;
    return -min;
}

static void trial_scales(const qd_scale_search *search, const float *extents, float steps, float *restrict scales)
{
    for (size_t group = 0; group < GROUPS; group++)
        scales[group] = fabsf(extents[group]) / steps;
    if (search->is_block_scaled) {
        for (size_t group = 0; group < GROUPS; group++)
            scales[group] = qd_block_scale_near(search->format, scales[group]);
        qd_block_steps(search->format, GROUPS, scales, scales);
        return;
    }
    /* A group of zeros is exact with any scale, so it gets 1. Other scales are at least FLT_MIN, since the reciprocal
     * of a subnormal one may overflow. */
    const qd_element element = search->format->scale_element;
    for (size_t group = 0; group < GROUPS; group++) {
        const float scale = copysignf(qd_round_scale(element, qd_greater(scales[group], FLT_MIN)), extents[group]);
        scales[group] = extents[group] == 0 ? 1 : scale;
    }
}

/* Puts the middle of the range on the middle of the codes, as nearly as a code can. */
static float centred_zero_point(const qd_plan *codes, float min, float max, float scale)
{
    return qd_nearest_code(codes, (codes->low + codes->high) / 2 - (min / 2 + max / 2) / scale);
}

typedef struct scale_trial {
    float scales[GROUPS], zero_points[GROUPS];
} scale_trial;

bool qd_search_scales(const qd_kernels *kernels, const qd_scale_search *search, size_t length, const float *weights,
                      const float *importance, float *scales, float *zero_points)
{
    float min[GROUPS] = {0}, max[GROUPS] = {0}, extents[GROUPS];
    kernels->range(&(qd_patch){.rows = length, .length = GROUPS, .strided = true}, weights, min, max);
    for (size_t group = 0; group < GROUPS; group++)
        extents[group] = extent_of(search, min[group], max[group]);
    if (!kernels->all_finite(GROUPS, extents))
        return false;

    scale_trial tried[QD_MOST_TRIALS];
    float reciprocals[GROUPS], errors[GROUPS];
    size_t best[GROUPS] = {0};
    double least[GROUPS];
    for (size_t group = 0; group < GROUPS; group++)
        least[group] = INFINITY;
    qd_plan plan = search->codes;
    plan.factor = reciprocals;
    for (size_t index = 0; index < search->trial_count; index++) {
        float *scale = tried[index].scales, *zero_point = tried[index].zero_points;
        trial_scales(search, extents, search->steps[index], scale);
        if (index == 0 && !kernels->all_finite(GROUPS, scale))
            return false;
        for (size_t group = 0; group < GROUPS; group++) {
            reciprocals[group] = 1 / scale[group];
            zero_point[group] = search->is_symmetric ? search->zero_point
                                                     : centred_zero_point(&plan, min[group], max[group], scale[group]);
        }
        plan.after = zero_point;
        kernels->weighted_errors(&plan, length, weights, importance, errors);
        /* This has no branch, since which trial wins cannot be predicted. A NaN never does. */
        for (size_t group = 0; group < GROUPS; group++) {
            const double error = (double)errors[group] * scale[group] * scale[group], before = least[group];
            best[group] = qd_max_size(best[group], index * (error < before));
            least[group] = error < before ? error : before;
        }
    }
    for (size_t group = 0; group < GROUPS; group++) {
        scales[group] = tried[best[group]].scales[group];
        zero_points[group] = tried[best[group]].zero_points[group];
    }
    return true;
}
