#include "core/kernels/matmul.h"

#include <assert.h>

static int32_t multiply_column(size_t depth, const uint8_t *activations, const int8_t *column)
{
    int32_t sum = 0;
    for (size_t k = 0; k < depth; k++)
        sum += activations[k] * column[k / QD_QUAD_DEPTH * QD_QUAD_BYTES + k % QD_QUAD_DEPTH];
    return sum;
}

void qd_matmul_scalar(const qd_matmul *product, int32_t *sums)
{
    assert(product->rows <= QD_MATMUL_MAX_ROWS && product->depth <= QD_MATMUL_MAX_DEPTH);
    for (size_t row = 0; row < product->rows; row++) {
        const uint8_t *activations = product->activations + row * product->row_stride;
        for (size_t panel = 0; panel < product->panels; panel++) {
            const int8_t *weights = product->weights + panel * product->panel_stride;
            for (size_t column = 0; column < QD_PANEL_COLUMNS; column++)
                *sums++ = multiply_column(product->depth, activations, weights + column * QD_QUAD_DEPTH);
        }
    }
}
