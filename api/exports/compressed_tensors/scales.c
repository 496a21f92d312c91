/* Rounds scales to 16 bits, and measures what that costs a weight. */
#include <math.h>

#include "api/exports/compressed_tensors/checkpoint.h"
#include "core/float_bits.h"

enum { RUN = 16384 }; /* How many values are read at a time. */

/* This does not check for overflow, because every scale that it is given fits the type `element`. The scale was either
 * rounded to that type before, or is smaller than the largest value in a weight of that type, or is below 2^-14. */
uint16_t qd_narrow_scale(float scale, qd_element element)
{
    const uint32_t sign = scale < 0 ? 0x8000 : 0;
    scale = fabsf(scale);
    uint32_t bits;
    if (element == QD_BF16)
        bits = qd_bfloat16_bits(scale);
    else if (scale >= 0x1p-14F)
        bits = qd_round_off(qd_float_bits(scale) - ((127U - 15) << 23), 13);
    else
        bits = (uint32_t)rintf(scale * 0x1p24F);
    return (uint16_t)(sign | (bits != 0 ? bits : 1));
}

/* The cursors that serve one weight after another. */
typedef struct probe {
    const qd_context *context;
    qd_weight_source source;
    qd_cursor *scales, *values;
} probe;

/* Sums the squared change in the weight's values that comes from rounding its scales below 2^-14 to float16. Unless
 * `is_exact`, it gives an upper bound, from the scales alone. */
static qd_status sum_rounding_noise(probe *at, bool is_exact, double *out, qd_error *err)
{
    const qd_scheme *scheme = &at->source.weight.format.scheme;
    qd_layout layout;
    QD_TRY(qd_format_layout(&at->source.weight.format, &at->source.weight.shape, &layout, err));
    const size_t group_size = layout.blocks[0] * layout.blocks[1];
    const double most_steps = scheme->dtype.kind == QD_DTYPE_INT ? 1 << scheme->dtype.bits : 448;
    QD_TRY(qd_cursor_open(at->context, &at->source, QD_VIEW_SCALES, &at->scales, err));
    if (is_exact)
        QD_TRY(qd_cursor_open(at->context, &at->source, QD_VIEW_FLOATS, &at->values, err));
    *out = 0;
    for (size_t groups = layout.groups; groups > 0; groups--) {
        float scale;
        QD_TRY(qd_cursor_read(at->scales, sizeof(scale), &scale, err));
        double steps = is_exact ? 0 : most_steps * most_steps * (double)group_size;
        for (size_t done = 0; is_exact && done < group_size; done += RUN) {
            const size_t count = qd_min_size(RUN, group_size - done);
            const void *run;
            QD_TRY(qd_cursor_lend(at->values, count * sizeof(float), &run, err));
            for (size_t i = 0; i < count; i++)
                steps += pow(((const float *)run)[i] / scale, 2);
        }
        scale = fabsf(scale);
        if (scale < 0x1p-14F)
            *out += steps * pow(qd_narrow_scale(scale, QD_F16) * 0x1p-24 - (double)scale, 2);
    }
    return QD_OK;
}

/* The rounding harms a weight if it adds more than half of the noise that the weight's report states. Only a scale
 * below 2^-14 can do that, since float16 has fewer digits there. */
qd_status qd_find_harmed_weight(const qd_checkpoint *checkpoint, const qd_weight **out, qd_error *err)
{
    probe at = {&checkpoint->call->context, .source.store = checkpoint->call->service->store};
    *out = NULL;
    for (size_t i = 0; i < checkpoint->count && !*out; i++) {
        const qd_weight *weight = &checkpoint->weights[i];
        if (weight->kept || checkpoint->faults[i] || weight->format.scale_element == QD_F16 ||
            qd_dtype_is_block_scaled(weight->format.scheme.dtype) ||
            (qd_exported_scale_element(weight) != QD_F16 && !checkpoint->is_float16))
            continue;
        /* The second term allows for the error of rounding an ordinary scale to float16, so that a weight with no noise
         * at all is not refused. */
        const double harmless = weight->report.noise / 2 + weight->report.signal * 0x1p-22;
        double noise;
        at.source.weight = *weight;
        QD_TRY(sum_rounding_noise(&at, false, &noise, err));
        /* The exact sum reads each group's values in one run, which a tile's are not. */
        if (noise > harmless && !qd_format_has_tiles(&weight->format))
            QD_TRY(sum_rounding_noise(&at, true, &noise, err));
        *out = noise > harmless ? weight : NULL;
    }
    return QD_OK;
}
