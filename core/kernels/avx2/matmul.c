/* The integer matrix product for AVX2 without VNNI.
 *
 * For any number c, sum(a * w) = c * sum(w) + sum((a - c) * w). Each row's c, its "centre", is about the mean of its
 * activations, so most a - c are small. The depth is taken in stretches. One in which nearly all a - c are small takes
 * the fast path of matmul_bytes.h, and any other goes to matmul_words.h. A partial sum may wrap around 32 bits, but the
 * final sum fits and is exact. */
#include <assert.h>

#include "core/kernels/avx2/matmul_bytes.h"
#include "core/kernels/avx2/matmul_words.h"

/* Returns the mean of the first STRETCH codes. Any centre gives the exact result, so an estimate is enough. */
static uint8_t mean_of(size_t depth, const uint8_t *codes)
{
    const size_t count = qd_min_size(depth, STRETCH);
    uint32_t sum = 0;
    for (size_t k = 0; k < count; k++)
        sum += codes[k];
    return (uint8_t)(sum / qd_max_size(count, 1));
}

void qd_matmul_avx2(const qd_matmul *product, int32_t *sums)
{
    assert(product->rows <= QD_MATMUL_MAX_ROWS && product->depth <= QD_MATMUL_MAX_DEPTH);
    const size_t width = product->panels * QD_PANEL_COLUMNS;
    uint8_t centres[QD_MATMUL_MAX_ROWS];
    for (size_t row = 0; row < product->rows; row++) {
        const uint8_t centre = mean_of(product->depth, product->activations + row * product->row_stride);
        for (size_t column = 0; column < width; column++)
            sums[row * width + column] = centre * product->weight_sums[column];
        centres[row] = centre;
    }
    for (size_t start = 0; start < product->depth; start += STRETCH) {
        const stretch part = {product, centres, start, qd_min_size(STRETCH, product->depth - start), sums};
        if (!multiply_as_bytes(&part))
            multiply_as_words(&part);
    }
}
