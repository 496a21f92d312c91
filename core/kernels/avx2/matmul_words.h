/* The general path of the AVX2 matrix product, right for any activations. Both operands are widened to 16 bits for
 * vpmaddwd, which takes four instructions for 32 products. */
#ifndef QD_CORE_KERNELS_AVX2_MATMUL_WORDS_H
#define QD_CORE_KERNELS_AVX2_MATMUL_WORDS_H

#include "core/kernels/avx2/matmul_stretch.h"

enum { WORD_TILE_ROWS = 6 };

/* The operands of one register tile: a few rows of activations, and one stretch of one panel of weights. */
typedef struct word_tile {
    size_t quads;
    const prepared_row *rows;
    const int8_t *weights;
    size_t ahead;
    int32_t *sums;
    size_t sums_stride;
} word_tile;

/* Widens a row to 16 bits and subtracts its centre (see matmul.c). The last quad is padded with zeros. */
static void prepare_words(size_t depth, const uint8_t *codes, prepared_row *row)
{
    const uint8_t centre = row->centre;
    int16_t *out = row->words;
    size_t k = 0;
    for (; k + 16 <= depth; k += 16) {
        const __m256i words = _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)(codes + k)));
        _mm256_storeu_si256((__m256i *)(out + k), _mm256_sub_epi16(words, _mm256_set1_epi16(centre)));
    }
    for (; k < depth; k++)
        out[k] = (int16_t)(codes[k] - centre);
    for (; k % QD_QUAD_DEPTH != 0; k++)
        out[k] = 0;
}

/* `rows` and `vectors` are constants wherever this is inlined, so the loops unroll and the sums stay in registers. */
static inline __attribute__((always_inline)) void multiply_word_tile(size_t rows, size_t vectors, const word_tile *work,
                                                                     size_t first_column)
{
    __m256i partial[WORD_TILE_ROWS][PANEL_VECTORS];
    UNROLLED (i, rows * vectors)
        partial[i / vectors][i % vectors] = _mm256_setzero_si256();

    const prepared_row *prepared = work->rows;
    const int8_t *weights = work->weights + first_column * QD_QUAD_DEPTH;
    const int8_t *const end = weights + work->quads * QD_QUAD_BYTES;
    const size_t ahead = work->ahead;
    for (size_t k = 0; weights != end; weights += QD_QUAD_BYTES, k += QD_QUAD_DEPTH) {
        if (ahead)
            _mm_prefetch(weights + ahead, _MM_HINT_T1);
        __m256i wide[PANEL_VECTORS];
        UNROLLED (v, vectors)
            wide[v] = widened_weights(weights, v);
        UNROLLED (row, rows) {
            const __m256i quad = _mm256_broadcastq_epi64(_mm_loadu_si64(prepared[row].words + k));
            UNROLLED (v, vectors)
                partial[row][v] = add_in_place(partial[row][v], _mm256_madd_epi16(wide[v], quad));
        }
    }
    UNROLLED (pair, rows * vectors / 2) {
        const size_t row = 2 * pair / vectors, v = 2 * pair % vectors;
        add_partial_columns(partial[row][v], partial[row][v + 1],
                            work->sums + row * work->sums_stride + first_column + v * VECTOR_COLUMNS);
    }
}

/* AVX2's sixteen registers hold the sums of two rows for a whole panel, or of six rows for half a panel. So more than
 * two rows take two passes. */
static void multiply_word_rows(size_t rows, const word_tile *work)
{
    if (rows == 1) {
        multiply_word_tile(1, 4, work, 0);
    } else if (rows == 2) {
        multiply_word_tile(2, 4, work, 0);
    } else {
        for (size_t column = 0; column < QD_PANEL_COLUMNS; column += QD_PANEL_COLUMNS / 2) {
            if (rows == 3)
                multiply_word_tile(3, 2, work, column);
            else if (rows == 4)
                multiply_word_tile(4, 2, work, column);
            else if (rows == 5)
                multiply_word_tile(5, 2, work, column);
            else
                multiply_word_tile(WORD_TILE_ROWS, 2, work, column);
        }
    }
}

static void multiply_as_words(const stretch *part)
{
    const qd_matmul *product = part->product;
    word_tile work = {.quads = qd_divide_up(part->depth, QD_QUAD_DEPTH),
                      .sums_stride = product->panels * QD_PANEL_COLUMNS};
    for (size_t panel = 0; panel < product->panels; panel++) {
        work.weights = weights_of(part, panel);
        for (size_t row = 0; row < product->rows; row += WORD_TILE_ROWS) {
            work.ahead = distance_to_fetch(part, panel, row + WORD_TILE_ROWS);
            work.rows = part->rows + row;
            work.sums = sums_of(part, row, panel);
            multiply_word_rows(qd_min_size(WORD_TILE_ROWS, product->rows - row), &work);
        }
    }
}

#endif
