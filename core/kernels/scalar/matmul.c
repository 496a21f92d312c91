#include "core/kernels/matmul.h"

#include <assert.h>

static int32_t multiply_column(size_t depth, const uint8_t *activations, const int8_t *column)
{
    int32_t sum = 0;
    for (size_t k = 0; k < depth; k++)
        sum += activations[k] * column[k / QD_QUAD_DEPTH * QD_QUAD_BYTES + k % QD_QUAD_DEPTH];
    return sum;
}

static size_t no_room(size_t depth)
{
    (void)depth;
    return 0;
}

static void prepare_nothing(const qd_matmul *product, void *room)
{
    (void)product, (void)room;
}

static void multiply(const qd_matmul *product, const void *room, int32_t *sums)
{
    (void)room;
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

const qd_matmul_kernel qd_matmul_scalar = {no_room, prepare_nothing, multiply};
