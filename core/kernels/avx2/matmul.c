/* The integer matrix product for AVX2 without VNNI.
 *
 * For any number c, sum(a * w) = c * sum(w) + sum((a - c) * w). Each row's c, its "centre", is about the mean of its
 * activations, so most a - c are small. The depth is taken in stretches. One in which nearly all a - c are small takes
 * the fast path of matmul_bytes.h, and any other goes to matmul_words.h. A partial sum may wrap around 32 bits, but the
 * final sum fits and is exact. */
#include <assert.h>

#include "core/kernels/avx2/matmul_bytes.h"
#include "core/kernels/avx2/matmul_words.h"

/* Any centre gives the exact result, so the mean of the first STRETCH codes is enough. It is kept a little way from
 * the ends. After a ReLU the zeros are then still no outliers, and fewer of the large codes are. */
static uint8_t centre_of(size_t depth, const uint8_t *codes)
{
    enum { MARGIN = SAFE_DISTANCE / 4 };
    const size_t count = qd_min_size(depth, STRETCH);
    uint32_t sum = 0;
    for (size_t k = 0; k < count; k++)
        sum += codes[k];
    return (uint8_t)qd_min_size(qd_max_size(sum / qd_max_size(count, 1), MARGIN), UINT8_MAX - MARGIN);
}

/* The room holds an array of [stretches, rows]. */
static size_t room_for_a_row(size_t depth)
{
    return qd_divide_up(depth, STRETCH) * sizeof(prepared_row);
}

static void prepare(const qd_matmul *product, void *room)
{
    assert(product->rows <= QD_MATMUL_MAX_ROWS && product->depth <= QD_MATMUL_MAX_DEPTH);
    uint8_t centres[QD_MATMUL_MAX_ROWS];
    for (size_t row = 0; row < product->rows; row++)
        centres[row] = centre_of(product->depth, product->activations + row * product->row_stride);

    prepared_row *rows = room;
    for (size_t start = 0; start < product->depth; start += STRETCH, rows += product->rows) {
        const size_t depth = qd_min_size(STRETCH, product->depth - start);
        const uint8_t *codes = product->activations + start;
        for (size_t row = 0; row < product->rows; row++)
            rows[row].centre = centres[row];
        const bool as_bytes = prepare_bytes(product->rows, depth, codes, product->row_stride, rows);
        for (size_t row = 0; row < product->rows; row++) {
            rows[row].is_words = !as_bytes;
            if (!as_bytes)
                prepare_words(depth, codes + row * product->row_stride, &rows[row]);
        }
    }
}

static void multiply(const qd_matmul *product, const void *room, int32_t *sums)
{
    const size_t width = product->panels * QD_PANEL_COLUMNS;
    const prepared_row *rows = room;
    for (size_t row = 0; row < product->rows; row++) {
        const int32_t centre = rows[row].centre;
        for (size_t column = 0; column < width; column++)
            sums[row * width + column] = centre * product->weight_sums[column];
    }
    for (size_t start = 0; start < product->depth; start += STRETCH, rows += product->rows) {
        const stretch part = {product, rows, start, qd_min_size(STRETCH, product->depth - start), sums};
        if (rows->is_words)
            multiply_as_words(&part);
        else
            multiply_as_bytes(&part);
    }
}

const qd_matmul_kernel qd_matmul_avx2 = {room_for_a_row, prepare, multiply};
