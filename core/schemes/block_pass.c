#include "core/schemes/block_pass.h"

#include "core/schemes/block_scales.h"
#include "core/schemes/extremes.h"
#include "core/split.h"

typedef struct block_work {
    const qd_kernels *kernels;
    const qd_tensor *input;
    size_t block_size;
    qd_block_rule rule;
    qd_plan plan;
    bool has_magnitudes; /* `scale` already holds each block's largest magnitude. */
    bool packed;
    float *scale;
    uint8_t *codes;
} block_work;

static bool quantize_tile(const block_work *work, size_t first, size_t n)
{
    const qd_kernels *kernels = work->kernels;
    float room[QD_TILE], factor[QD_TILE / QD_HALF_ROW];
    uint8_t unpacked[QD_TILE];
    const float *x = qd_floats_at(kernels, work->input->element, work->input->data, first, n, room);
    const qd_patch blocks = {.rows = n / work->block_size, .length = work->block_size};
    float *scale = work->scale + first / work->block_size;
    if (!work->has_magnitudes && !kernels->magnitudes(blocks.rows, blocks.length, x, scale))
        return false;
    if (!kernels->block_scales(work->rule, blocks.rows, scale))
        return false;
    kernels->block_factors(work->rule, blocks.rows, scale, factor);
    qd_plan plan = work->plan;
    plan.factor = factor;
    if (!kernels->quantize(&plan, &blocks, x, work->packed ? unpacked : work->codes + first))
        return false;
    if (work->packed)
        kernels->pack(4, n, unpacked, work->codes + first / 2);
    return true;
}

static bool quantize_part(void *work, size_t part, size_t first, size_t count)
{
    (void)part;
    for (size_t at = 0; at < count; at += QD_TILE)
        if (!quantize_tile(work, first + at, qd_min_size(QD_TILE, count - at)))
            return false;
    return true;
}

bool qd_block_pass_suits(const qd_quant_format *format, const qd_layout *layout)
{
    const size_t block_size = qd_dtype_block_size(format->scheme.dtype);
    return block_size != 0 && qd_layout_is_rows(layout) && qd_layout_row_length(layout) == block_size;
}

bool qd_block_pass(const qd_context *context, const qd_tensor *input, qd_quant_format *format, bool packed,
                   float *scale, void *codes)
{
    const size_t count = qd_tensor_count(input), block_size = format->scheme.block_size;
    /* A global scale comes from the whole tensor, so the magnitudes take a pass of their own first. */
    const bool has_magnitudes = qd_format_lacks_global_scale(format);
    if (has_magnitudes) {
        float largest = 0;
        if (!qd_row_magnitudes(context, input, block_size, scale, &largest))
            return false;
        format->blocks.global_scale = qd_global_scale_for(format, largest);
    }
    block_work work = {
        context->kernels, input, block_size, qd_block_rule_of(format), qd_block_codes(format), has_magnitudes,
        packed,           scale, codes};
    work.plan.prefetch = input->element == QD_F32;
    return qd_run_split(context->workers, qd_split_into(count, QD_MOST_PARTS), quantize_part, &work) == count;
}
