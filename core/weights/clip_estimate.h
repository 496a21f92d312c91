/* The ratios that method=mse tries, and a quick way to tell which of them the exact search would choose.
 *
 * The exact search, in slab_quantize.c, quantizes and dequantizes, and adds the squared errors in double. An estimate
 * in float32 is several times as fast, and its distance from that sum has a known bound. So where one ratio leads by
 * more than the bound, it is the exact search's choice too. That settles all but a few groups in a hundred. */
#ifndef QD_CORE_WEIGHTS_CLIP_ESTIMATE_H
#define QD_CORE_WEIGHTS_CLIP_ESTIMATE_H

#include "core/schemes/extremes.h"
#include "core/schemes/quant_format.h"

/* The search for the least squared error has two rounds. The first multiplies a group's range by each coarse ratio. The
 * second multiplies the best coarse ratio by each fine one, but never goes above 1. On Gaussian groups of 128 this
 * comes within 0.1 dB of trying 200 ratios, at 2, 4 and 8 bits. */
static const float qd_coarse_ratios[] = {1, .95F, .9F, .85F, .8F, .75F, .68F, .6F, .5F, .4F, .3F, .2F, .1F};
static const float qd_fine_ratios[] = {.93F, .96F, .975F, .99F, 1.01F, 1.025F, 1.04F, 1.07F};

/* A ratio replaces the best so far only if its error is below this share of the best error. A smaller gain could be
 * mere rounding in the sums. */
#define QD_CLEAR_WIN (1 - 0x1p-20)

/* Whether the groups of a whole slab set can be estimated. They must follow each other in memory, and be of values so
 * moderate that no trial can overflow. */
bool qd_can_estimate_ratios(const qd_quant_format *format, const qd_layout *layout, const qd_extremes *extremes);

/* Sets each group's ratio, or 0 if its best trials are too close to tell apart. */
qd_status qd_estimate_ratios(const qd_context *context, const qd_quant_format *format, const qd_layout *layout,
                             const float *x, const qd_extremes *extremes, float *ratios, qd_error *err);

#endif
