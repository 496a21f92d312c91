#include "core/kernels/grouped.h"

#include <math.h>

#include "core/common.h"

/* Code `k` of a column, less its zero point. */
static int32_t centred_code(const qd_weight_block *block, unsigned bits, size_t column, size_t k)
{
    const size_t quad = k / QD_QUAD_DEPTH, line = bits == 4 ? quad / 2 : quad;
    const uint8_t byte = block->lines[line * QD_LINE_BYTES + column * QD_QUAD_DEPTH + k % QD_QUAD_DEPTH];
    return (bits == 8 ? byte : quad % 2 == 0 ? byte & 0xf : byte >> 4) - block->zero_points[column];
}

void qd_grouped_ints_scalar(const qd_grouped *product, float *totals)
{
    for (size_t group = 0; group < product->groups; group++) {
        const qd_weight_block *block = qd_block_at(product, group);
        const size_t depth = qd_depth_of_group(product, group);
        for (size_t row = 0; row < product->rows; row++) {
            const size_t index = group * product->all_rows + row;
            const int8_t *codes = (const int8_t *)product->input + index * product->group_depth;
            for (size_t column = 0; column < QD_WIDE_COLUMNS; column++) {
                int32_t sum = 0;
                for (size_t k = 0; k < depth; k++)
                    sum += codes[k] * centred_code(block, product->bits, column, k);
                totals[row * QD_WIDE_COLUMNS + column] +=
                    (float)sum * (product->input_groups[index].scale * block->scales[column]);
            }
        }
    }
}

static void add_float_group(const qd_weight_block *block, unsigned bits, size_t depth, const float *x, float *totals)
{
    for (size_t start = 0; start < depth; start += QD_FLOAT_STRETCH) {
        const size_t end = qd_min_size(start + QD_FLOAT_STRETCH, depth);
        for (size_t column = 0; column < QD_WIDE_COLUMNS; column++) {
            float sum = 0;
            for (size_t k = start; k < end; k++)
                sum = fmaf(x[k], (float)centred_code(block, bits, column, k) * block->scales[column], sum);
            totals[column] += sum;
        }
    }
}

void qd_grouped_floats_scalar(const qd_grouped *product, float *totals)
{
    for (size_t group = 0; group < product->groups; group++) {
        for (size_t row = 0; row < product->rows; row++)
            add_float_group(qd_block_at(product, group), product->bits, qd_depth_of_group(product, group),
                            (const float *)product->input + (group * product->all_rows + row) * product->group_depth,
                            totals + row * QD_WIDE_COLUMNS);
    }
}
