/* Both sides are widened to 16 bits for vpmaddwd. vpmaddubsw would take the bytes as they are, but it saturates. */
#include "core/kernels/matmul.h"

#include <assert.h>
#include <immintrin.h>
#include <string.h>

#include "core/common.h"
#include "core/kernels/unrolled.h"

enum {
    STRETCH = 1024,          /* How many activations of each row are widened at a time. */
    WIDE_ROW = STRETCH + 32, /* A power of two would put all rows in the same cache sets. */
    TILE_ROWS = 6,
    VECTOR_COLUMNS = 4, /* A vector holds this many columns of a quad, and gives two partial sums for each. */
};

/* The operands of one tile: a few rows, times a stretch of one panel. */
typedef struct tile {
    size_t quads;
    const int16_t *activations; /* Rows are WIDE_ROW apart. */
    const int8_t *weights;
    const int8_t *next_weights; /* The stretch to fetch meanwhile. */
    int32_t *sums;
    size_t sums_stride;
} tile;

/* Pads the last quad with zeros. */
static void widen_row(size_t depth, const uint8_t *codes, int16_t *out)
{
    size_t k = 0;
    for (; k + 16 <= depth; k += 16)
        _mm256_storeu_si256((__m256i *)(out + k), _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)(codes + k))));
    for (; k < depth; k++)
        out[k] = codes[k];
    for (; k % QD_QUAD_DEPTH != 0; k++)
        out[k] = 0;
}

/* Adds the partial sums of eight columns to `sums`. */
static inline void add_columns(__m256i first, __m256i second, int32_t *sums)
{
    const __m256i columns = _mm256_permute4x64_epi64(_mm256_hadd_epi32(first, second), _MM_SHUFFLE(3, 1, 2, 0));
    _mm256_storeu_si256((__m256i *)sums, _mm256_add_epi32(columns, _mm256_loadu_si256((const __m256i *)sums)));
}

/* `rows` and `vectors` are constants wherever this is inlined, so the loops over them unroll into registers. */
static inline __attribute__((always_inline)) void multiply_tile(size_t rows, size_t vectors, const tile *work,
                                                                size_t first_column)
{
    __m256i partial[TILE_ROWS][QD_PANEL_COLUMNS / VECTOR_COLUMNS];
    UNROLLED (i, rows * vectors)
        partial[i / vectors][i % vectors] = _mm256_setzero_si256();

    const int16_t *activations = work->activations;
    const int8_t *weights = work->weights + first_column * QD_QUAD_DEPTH;
    const int8_t *const end = weights + work->quads * QD_QUAD_BYTES;
    const ptrdiff_t ahead = work->next_weights - work->weights;
    for (; weights != end; weights += QD_QUAD_BYTES, activations += QD_QUAD_DEPTH) {
        _mm_prefetch(weights + ahead, _MM_HINT_T1);
        __m256i wide[QD_PANEL_COLUMNS / VECTOR_COLUMNS];
        UNROLLED (v, vectors)
            wide[v] = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)weights + v));
        UNROLLED (row, rows) {
            const __m256i quad = _mm256_broadcastq_epi64(_mm_loadu_si64(activations + row * WIDE_ROW));
            UNROLLED (v, vectors) {
                __m256i sum = _mm256_add_epi32(partial[row][v], _mm256_madd_epi16(wide[v], quad));
                /* Pins the sum to a register here; gcc would otherwise do all products first, and spill them. */
                __asm__ volatile("" : "+x"(sum));
                partial[row][v] = sum;
            }
        }
    }
    UNROLLED (pair, rows * vectors / 2) {
        const size_t row = 2 * pair / vectors, v = 2 * pair % vectors;
        add_columns(partial[row][v], partial[row][v + 1],
                    work->sums + row * work->sums_stride + first_column + v * VECTOR_COLUMNS);
    }
}

/* Sixteen registers hold the sums of two rows across a panel, or of six across half of it. */
static void multiply_panel(size_t rows, const tile *work)
{
    if (rows == 1) {
        multiply_tile(1, 4, work, 0);
    } else if (rows == 2) {
        multiply_tile(2, 4, work, 0);
    } else {
        for (size_t column = 0; column < QD_PANEL_COLUMNS; column += QD_PANEL_COLUMNS / 2) {
            if (rows == 3)
                multiply_tile(3, 2, work, column);
            else if (rows == 4)
                multiply_tile(4, 2, work, column);
            else if (rows == 5)
                multiply_tile(5, 2, work, column);
            else
                multiply_tile(TILE_ROWS, 2, work, column);
        }
    }
}

/* Adds the products of `depth` activations of each row, from `start` on. */
static void multiply_stretch(const qd_matmul *product, size_t start, size_t depth, int32_t *sums)
{
    _Alignas(64) int16_t wide[QD_MATMUL_MAX_ROWS * WIDE_ROW];
    const size_t quads = qd_divide_up(depth, QD_QUAD_DEPTH);
    for (size_t row = 0; row < product->rows; row++)
        widen_row(depth, product->activations + row * product->row_stride + start, wide + row * WIDE_ROW);

    tile work = {.quads = quads, .sums_stride = product->panels * QD_PANEL_COLUMNS};
    for (size_t panel = 0; panel < product->panels; panel++) {
        work.weights = product->weights + panel * product->panel_stride + start * QD_PANEL_COLUMNS;
        for (size_t row = 0; row < product->rows; row += TILE_ROWS) {
            /* Fetched any sooner, the next panel would push this one out of the first cache. */
            const bool is_last_use = row + TILE_ROWS >= product->rows && panel + 1 < product->panels;
            work.next_weights = work.weights + (is_last_use ? product->panel_stride : 0);
            work.activations = wide + row * WIDE_ROW;
            work.sums = sums + row * work.sums_stride + panel * QD_PANEL_COLUMNS;
            multiply_panel(qd_min_size(TILE_ROWS, product->rows - row), &work);
        }
    }
}

void qd_matmul_avx2(const qd_matmul *product, int32_t *sums)
{
    assert(product->rows <= QD_MATMUL_MAX_ROWS && product->depth <= QD_MATMUL_MAX_DEPTH);
    memset(sums, 0, product->rows * product->panels * QD_PANEL_COLUMNS * sizeof(*sums));
    for (size_t start = 0; start < product->depth; start += STRETCH)
        multiply_stretch(product, start, qd_min_size(STRETCH, product->depth - start), sums);
}
