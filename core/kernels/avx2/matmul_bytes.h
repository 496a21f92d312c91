/* The fast path of the AVX2 matrix product. vpmaddubsw multiplies unsigned by signed bytes without widening them first,
 * and adds neighbouring products in pairs. The pairs of two quads are added in 16 bits too, and only then widened, so
 * 64 products take five instructions.
 *
 * None of these 16-bit sums may overflow. The weights plus 128 are the unsigned operand, and the signed one is the
 * activations less their row's centre (see matmul.c). Four of them meet in a sum. If the positive ones among them add
 * up to at most 127, and so do the negative ones, the sum is at most 255 * 127 in magnitude, which fits. A quad of
 * activations that breaks this rule is an "outlier": the main loop sees zeros in its place, and it is multiplied
 * separately in 16 bits. */
#ifndef QD_CORE_KERNELS_AVX2_MATMUL_BYTES_H
#define QD_CORE_KERNELS_AVX2_MATMUL_BYTES_H

#include <string.h>

#include "core/kernels/avx2/matmul_stretch.h"

enum {
    BYTE_TILE_ROWS = 4,
    STEP_DEPTH = 2 * QD_QUAD_DEPTH,
    QUADS_PER_OUTLIER = 7, /* If over one quad in 7 is an outlier, matmul_words.h is just as fast. */
    WEIGHT_OFFSET = 128,
    SAFE_DISTANCE = 127,
};

/* Returns all ones in each 32-bit lane in which neither 16-bit half of `above` or `below` is over SAFE_DISTANCE. */
static inline __m256i are_near(__m256i above, __m256i below)
{
    return _mm256_cmpeq_epi32(_mm256_cmpgt_epi16(_mm256_max_epi16(above, below), _mm256_set1_epi16(SAFE_DISTANCE)),
                              _mm256_setzero_si256());
}

/* Returns one 32-bit lane for each four activations: zero if they are an outlier, and otherwise all ones. Of two quads
 * that break the rule only together, the second is the outlier. */
static inline __m256i safe_quads(__m256i codes, __m256i centres)
{
    const __m256i ones = _mm256_set1_epi8(1);
    __m256i above = _mm256_maddubs_epi16(_mm256_subs_epu8(codes, centres), ones);
    __m256i below = _mm256_maddubs_epi16(_mm256_subs_epu8(centres, codes), ones);
    const __m256i alone = are_near(above, below);
    above = _mm256_add_epi16(above, _mm256_slli_epi64(above & alone, 32));
    below = _mm256_add_epi16(below, _mm256_slli_epi64(below & alone, 32));
    return are_near(above, below);
}

/* Appends an outlier for each set bit of `lanes`, where bit i stands for quad `first_quad + i`. Returns false if there
 * is no room. */
static bool list_outliers(prepared_row *out, unsigned lanes, const uint8_t *codes, size_t first_quad)
{
    for (; lanes != 0; lanes &= lanes - 1) {
        if (out->outlier_count == QD_COUNT(out->outliers))
            return false;
        const size_t lane = (size_t)__builtin_ctz(lanes);
        outlier *found = &out->outliers[out->outlier_count++];
        found->quad = (uint32_t)(first_quad + lane);
        for (size_t k = 0; k < QD_QUAD_DEPTH; k++)
            found->activations[k] = (int16_t)(codes[lane * QD_QUAD_DEPTH + k] - out->centre);
    }
    return true;
}

/* The main loop takes whole steps, so a quad that is left over after them counts as an outlier. */
static inline size_t steps_in(size_t depth)
{
    return qd_divide_up(depth, QD_QUAD_DEPTH) / 2;
}

static bool centre_row(size_t depth, const uint8_t *row, prepared_row *out)
{
    const __m256i centres = _mm256_set1_epi8((char)out->centre), lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    const int spare_quad = qd_divide_up(depth, QD_QUAD_DEPTH) % 2 ? (int)(2 * steps_in(depth)) : -1;
    uint8_t padded[sizeof(__m256i)];
    __m256i total = _mm256_setzero_si256();
    out->outlier_count = 0;
    for (size_t k = 0; k < depth; k += sizeof(__m256i)) {
        const uint8_t *source = row + k;
        if (depth - k < sizeof padded)
            source = memcpy(memset(padded, out->centre, sizeof padded), source, depth - k);
        const __m256i codes = _mm256_loadu_si256((const __m256i *)source);
        const __m256i spare = _mm256_cmpeq_epi32(lanes, _mm256_set1_epi32(spare_quad - (int)(k / QD_QUAD_DEPTH)));
        const __m256i safe = safe_quads(codes, centres) & ~spare, centred = safe & _mm256_sub_epi8(codes, centres);
        _mm256_storeu_si256((__m256i *)(out->bytes + k), centred);
        total = _mm256_add_epi32(total, widen_pairs(_mm256_maddubs_epi16(_mm256_set1_epi8(1), centred)));
        const unsigned unsafe_lanes = (unsigned)_mm256_movemask_ps(_mm256_castsi256_ps(safe)) ^ 0xff;
        if (!list_outliers(out, unsafe_lanes, source, k / QD_QUAD_DEPTH))
            return false;
    }
    int32_t sums[sizeof total / sizeof(int32_t)];
    memcpy(sums, &total, sizeof sums);
    out->first_sum = 0;
    for (size_t lane = 0; lane < QD_COUNT(sums); lane++)
        out->first_sum -= WEIGHT_OFFSET * sums[lane];
    return true;
}

/* Prepares a stretch of each row. Returns false if there are too many outliers. */
static bool prepare_bytes(size_t rows, size_t depth, const uint8_t *codes, size_t row_stride, prepared_row *out)
{
    size_t outliers = 0;
    for (size_t row = 0; row < rows; row++) {
        if (!centre_row(depth, codes + row * row_stride, &out[row]))
            return false;
        outliers += out[row].outlier_count;
    }
    return outliers <= rows * depth / QD_QUAD_DEPTH / QUADS_PER_OUTLIER;
}

static inline __m256i raised_weights(const int8_t *quad, size_t half)
{
    return _mm256_loadu_si256((const __m256i *)quad + half) ^ _mm256_set1_epi8(-WEIGHT_OFFSET);
}

static inline __m256i repeated_quad(const int8_t *activations)
{
    int32_t quad = 0;
    memcpy(&quad, activations, sizeof quad);
    return _mm256_set1_epi32(quad);
}

/* `rows` is a constant wherever this is inlined, so the loops unroll and the sums stay in registers. */
static inline __attribute__((always_inline)) void multiply_byte_tile(size_t rows, const stretch *part, size_t first_row,
                                                                     size_t panel)
{
    enum { HALVES = QD_QUAD_BYTES / sizeof(__m256i) };
    const prepared_row *prepared = part->rows + first_row;
    __m256i sums[BYTE_TILE_ROWS][HALVES];
    UNROLLED (i, rows * HALVES)
        sums[i / HALVES][i % HALVES] = _mm256_set1_epi32(prepared[i / HALVES].first_sum);

    const int8_t *weights = weights_of(part, panel);
    const size_t end = steps_in(part->depth) * STEP_DEPTH, ahead = distance_to_fetch(part, panel, first_row + rows);
    for (size_t k = 0; k < end; k += STEP_DEPTH, weights += (size_t)2 * QD_QUAD_BYTES) {
        if (ahead) {
            _mm_prefetch(weights + ahead, _MM_HINT_T1);
            _mm_prefetch(weights + ahead + QD_QUAD_BYTES, _MM_HINT_T1);
        }
        __m256i first[HALVES], second[HALVES];
        UNROLLED (half, HALVES) {
            first[half] = raised_weights(weights, half);
            second[half] = raised_weights(weights + QD_QUAD_BYTES, half);
        }
        UNROLLED (row, rows) {
            const int8_t *activations = prepared[row].bytes + k;
            __m256i pairs[HALVES];
            UNROLLED (half, HALVES)
                pairs[half] = _mm256_maddubs_epi16(first[half], repeated_quad(activations));
            UNROLLED (half, HALVES) {
                const __m256i more = _mm256_maddubs_epi16(second[half], repeated_quad(activations + QD_QUAD_DEPTH));
                sums[row][half] = add_in_place(sums[row][half], widen_pairs(_mm256_add_epi16(pairs[half], more)));
            }
        }
    }
    UNROLLED (i, rows * HALVES)
        add_columns(sums[i / HALVES][i % HALVES],
                    sums_of(part, first_row + i / HALVES, panel) + i % HALVES * QD_PANEL_COLUMNS / HALVES);
}

static void multiply_byte_panel(const stretch *part, size_t panel)
{
    for (size_t row = 0; row < part->product->rows; row += BYTE_TILE_ROWS) {
        const size_t left = part->product->rows - row;
        if (left == 1)
            multiply_byte_tile(1, part, row, panel);
        else if (left == 2)
            multiply_byte_tile(2, part, row, panel);
        else if (left == 3)
            multiply_byte_tile(3, part, row, panel);
        else
            multiply_byte_tile(BYTE_TILE_ROWS, part, row, panel);
    }
}

static void multiply_outliers(const prepared_row *row, const int8_t *weights, int32_t *sums)
{
    __m256i partial[PANEL_VECTORS] = {0};
    for (const outlier *each = row->outliers; each != row->outliers + row->outlier_count; each++) {
        const __m256i quad = _mm256_broadcastq_epi64(_mm_loadu_si64(each->activations));
        UNROLLED (v, PANEL_VECTORS) {
            const __m256i wide = widened_weights(weights + (size_t)each->quad * QD_QUAD_BYTES, v);
            partial[v] = add_in_place(partial[v], _mm256_madd_epi16(wide, quad));
        }
    }
    UNROLLED (pair, PANEL_VECTORS / 2)
        add_partial_columns(partial[2 * pair], partial[2 * pair + 1], sums + 2 * pair * VECTOR_COLUMNS);
}

static void multiply_as_bytes(const stretch *part)
{
    for (size_t panel = 0; panel < part->product->panels; panel++) {
        multiply_byte_panel(part, panel);
        for (size_t row = 0; row < part->product->rows; row++) {
            if (part->rows[row].outlier_count > 0)
                multiply_outliers(&part->rows[row], weights_of(part, panel), sums_of(part, row, panel));
        }
    }
}

#endif
