/* The fast path of the AVX2 matrix product. vpmaddubsw multiplies unsigned by signed bytes without widening them first,
 * so 32 products take three instructions.
 *
 * The instruction adds neighbouring products in pairs, and saturates each pair's sum at 16 bits, which must not happen.
 * The weights plus 128 are its unsigned operand, and its signed one is the activations less their row's centre (see
 * matmul.c). If two neighbouring values of that operand and their sum all lie within 127 of zero, the pair's sum is at
 * most 255 * 127 in magnitude, which fits. A quad of activations that breaks this rule is an "outlier": the main loop
 * sees zeros in its place, and it is multiplied separately in 16 bits. */
#ifndef QD_CORE_KERNELS_AVX2_MATMUL_BYTES_H
#define QD_CORE_KERNELS_AVX2_MATMUL_BYTES_H

#include <string.h>

#include "core/kernels/avx2/matmul_stretch.h"

enum {
    BYTE_ROW = STRETCH + 64, /* Rows a power of two apart would compete for the same cache sets. */
    BYTE_TILE_ROWS = 4,
    QUADS_PER_OUTLIER = 12, /* If over one quad in 12 is an outlier, matmul_words.h is just as fast. */
    WEIGHT_OFFSET = 128,
    SAFE_DISTANCE = 127,
};

typedef struct outlier {
    int16_t activations[QD_QUAD_DEPTH];
    uint32_t quad;
} outlier;

typedef struct byte_rows {
    _Alignas(64) int8_t activations[QD_MATMUL_MAX_ROWS * BYTE_ROW];
    int32_t first_sums[QD_MATMUL_MAX_ROWS]; /* Each row's sums start here, to cancel what WEIGHT_OFFSET adds. */
    size_t outlier_ends[QD_MATMUL_MAX_ROWS];
    size_t outlier_count, most_outliers;
    outlier outliers[QD_MATMUL_MAX_ROWS * STRETCH / QD_QUAD_DEPTH / QUADS_PER_OUTLIER];
} byte_rows;

/* Returns one 32-bit lane for each four activations: all ones if vpmaddubsw cannot saturate on them, and zero if it
 * might, which makes them an outlier (see the top of this file). */
static inline __m256i safe_quads(__m256i codes, uint8_t centre)
{
    const __m256i centres = _mm256_set1_epi16(centre);
    const __m256i even = _mm256_sub_epi16(_mm256_and_si256(codes, _mm256_set1_epi16(0xff)), centres);
    const __m256i odd = _mm256_sub_epi16(_mm256_srli_epi16(codes, 8), centres);
    const __m256i distance = _mm256_max_epi16(_mm256_max_epi16(_mm256_abs_epi16(even), _mm256_abs_epi16(odd)),
                                              _mm256_abs_epi16(_mm256_add_epi16(even, odd)));
    return _mm256_cmpeq_epi32(_mm256_cmpgt_epi16(distance, _mm256_set1_epi16(SAFE_DISTANCE)), _mm256_setzero_si256());
}

/* Multiplies the bytes, and returns in each 32-bit lane the sum of its four products. */
static inline __m256i dot(__m256i unsigned_bytes, __m256i signed_bytes)
{
    return _mm256_madd_epi16(_mm256_maddubs_epi16(unsigned_bytes, signed_bytes), _mm256_set1_epi16(1));
}

/* Appends an outlier for each set bit of `lanes`, where bit i stands for quad `first_quad + i`. Returns false if there
 * are too many outliers. */
static bool list_outliers(byte_rows *out, unsigned lanes, const uint8_t *codes, uint8_t centre, size_t first_quad)
{
    for (; lanes != 0; lanes &= lanes - 1) {
        if (out->outlier_count == out->most_outliers)
            return false;
        const size_t lane = (size_t)__builtin_ctz(lanes);
        outlier *found = &out->outliers[out->outlier_count++];
        found->quad = (uint32_t)(first_quad + lane);
        for (size_t k = 0; k < QD_QUAD_DEPTH; k++)
            found->activations[k] = (int16_t)(codes[lane * QD_QUAD_DEPTH + k] - centre);
    }
    return true;
}

static bool centre_row(const stretch *part, size_t row, byte_rows *out)
{
    const uint8_t centre = part->centres[row];
    uint8_t padded[sizeof(__m256i)];
    __m256i total = _mm256_setzero_si256();
    for (size_t k = 0; k < part->depth; k += sizeof(__m256i)) {
        const uint8_t *source = activations_of(part, row) + k;
        if (part->depth - k < sizeof padded)
            source = memcpy(memset(padded, centre, sizeof padded), source, part->depth - k);
        const __m256i codes = _mm256_loadu_si256((const __m256i *)source), safe = safe_quads(codes, centre);
        const __m256i centred = _mm256_and_si256(safe, _mm256_sub_epi8(codes, _mm256_set1_epi8((char)centre)));
        _mm256_storeu_si256((__m256i *)(out->activations + row * BYTE_ROW + k), centred);
        total = _mm256_add_epi32(total, dot(_mm256_set1_epi8(1), centred));
        const unsigned unsafe_lanes = (unsigned)_mm256_movemask_ps(_mm256_castsi256_ps(safe)) ^ 0xff;
        if (!list_outliers(out, unsafe_lanes, source, centre, k / QD_QUAD_DEPTH))
            return false;
    }
    int32_t lanes[sizeof total / sizeof(int32_t)];
    memcpy(lanes, &total, sizeof lanes);
    out->first_sums[row] = 0;
    for (size_t lane = 0; lane < QD_COUNT(lanes); lane++)
        out->first_sums[row] -= WEIGHT_OFFSET * lanes[lane];
    out->outlier_ends[row] = out->outlier_count;
    return true;
}

/* `rows` is a constant wherever this is inlined, so the loops unroll and the sums stay in registers. */
static inline __attribute__((always_inline)) void
multiply_byte_tile(size_t rows, const stretch *part, const byte_rows *centred, size_t first_row, size_t panel)
{
    enum { HALVES = QD_QUAD_BYTES / sizeof(__m256i) };
    __m256i sums[BYTE_TILE_ROWS][HALVES];
    UNROLLED (i, rows * HALVES)
        sums[i / HALVES][i % HALVES] = _mm256_set1_epi32(centred->first_sums[first_row + i / HALVES]);

    const int8_t *activations = centred->activations + first_row * BYTE_ROW;
    const int8_t *weights = weights_of(part, panel);
    const int8_t *const end = weights + qd_divide_up(part->depth, QD_QUAD_DEPTH) * QD_QUAD_BYTES;
    const size_t ahead = distance_to_fetch(part, panel, first_row + rows);
    for (; weights != end; weights += QD_QUAD_BYTES, activations += QD_QUAD_DEPTH) {
        if (ahead)
            _mm_prefetch(weights + ahead, _MM_HINT_T1);
        __m256i raised[HALVES];
        UNROLLED (half, HALVES)
            raised[half] =
                _mm256_add_epi8(_mm256_loadu_si256((const __m256i *)weights + half), _mm256_set1_epi8(-WEIGHT_OFFSET));
        UNROLLED (row, rows) {
            int32_t quad = 0;
            memcpy(&quad, activations + row * BYTE_ROW, sizeof quad);
            UNROLLED (half, HALVES)
                sums[row][half] = add_in_place(sums[row][half], dot(raised[half], _mm256_set1_epi32(quad)));
        }
    }
    UNROLLED (i, rows * HALVES)
        add_columns(sums[i / HALVES][i % HALVES],
                    sums_of(part, first_row + i / HALVES, panel) + i % HALVES * QD_PANEL_COLUMNS / HALVES);
}

static void multiply_byte_panel(const stretch *part, const byte_rows *centred, size_t panel)
{
    for (size_t row = 0; row < part->product->rows; row += BYTE_TILE_ROWS) {
        const size_t left = part->product->rows - row;
        if (left == 1)
            multiply_byte_tile(1, part, centred, row, panel);
        else if (left == 2)
            multiply_byte_tile(2, part, centred, row, panel);
        else if (left == 3)
            multiply_byte_tile(3, part, centred, row, panel);
        else
            multiply_byte_tile(BYTE_TILE_ROWS, part, centred, row, panel);
    }
}

static void multiply_outliers(const outlier *first, const outlier *end, const int8_t *weights, int32_t *sums)
{
    __m256i partial[PANEL_VECTORS] = {0};
    for (const outlier *each = first; each != end; each++) {
        const __m256i quad = _mm256_broadcastq_epi64(_mm_loadu_si64(each->activations));
        UNROLLED (v, PANEL_VECTORS) {
            const __m256i wide = widened_weights(weights + (size_t)each->quad * QD_QUAD_BYTES, v);
            partial[v] = _mm256_add_epi32(partial[v], _mm256_madd_epi16(wide, quad));
        }
    }
    UNROLLED (pair, PANEL_VECTORS / 2)
        add_partial_columns(partial[2 * pair], partial[2 * pair + 1], sums + 2 * pair * VECTOR_COLUMNS);
}

/* Adds the stretch's products to its sums. Returns false, having added nothing, if there are too many outliers. */
static bool multiply_as_bytes(const stretch *part)
{
    const qd_matmul *product = part->product;
    byte_rows centred;
    centred.outlier_count = 0;
    centred.most_outliers = product->rows * part->depth / QD_QUAD_DEPTH / QUADS_PER_OUTLIER;
    for (size_t row = 0; row < product->rows; row++) {
        if (!centre_row(part, row, &centred))
            return false;
    }
    for (size_t panel = 0; panel < product->panels; panel++) {
        multiply_byte_panel(part, &centred, panel);
        for (size_t row = 0, first = 0; row < product->rows; first = centred.outlier_ends[row++]) {
            if (centred.outlier_ends[row] > first)
                multiply_outliers(centred.outliers + first, centred.outliers + centred.outlier_ends[row],
                                  weights_of(part, panel), sums_of(part, row, panel));
        }
    }
    return true;
}

#endif
