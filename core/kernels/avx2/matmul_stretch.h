/* What matmul_bytes.h and matmul_words.h share. Both work through the depth one "stretch" of 1024 at a time. */
#ifndef QD_CORE_KERNELS_AVX2_MATMUL_STRETCH_H
#define QD_CORE_KERNELS_AVX2_MATMUL_STRETCH_H

#include <immintrin.h>

#include "core/common.h"
#include "core/kernels/matmul.h"
#include "core/kernels/unrolled.h"

enum {
    STRETCH = 1024, /* How many activations of each row are prepared at a time. */
    /* A vector of weights widened to 16 bits covers this many columns of a quad, with two partial sums for each. */
    VECTOR_COLUMNS = 4,
    PANEL_VECTORS = QD_PANEL_COLUMNS / VECTOR_COLUMNS,
};

/* A quad of activations that matmul_bytes.h multiplies apart from the others. */
typedef struct outlier {
    int16_t activations[QD_QUAD_DEPTH];
    uint32_t quad;
} outlier;

/* One stretch of one row's activations, less the row's centre (see matmul.c). Its size is no power of two, so rows do
 * not compete for the same cache sets. */
typedef struct prepared_row {
    union {
        _Alignas(64) int16_t words[STRETCH];
        struct {
            int8_t bytes[STRETCH];
            outlier outliers[STRETCH / sizeof(outlier)];
        };
    };
    bool is_words; /* The same for all the rows of a stretch. */
    uint8_t centre;
    size_t outlier_count;
    int32_t first_sum; /* With bytes, the sums start here, to cancel what is added to the weights. */
} prepared_row;

/* One stretch of a product: `depth` activations of each row, from index `start`. Their products with the weights are
 * added to `sums`. */
typedef struct stretch {
    const qd_matmul *product;
    const prepared_row *rows;
    size_t start, depth;
    int32_t *sums;
} stretch;

static inline const int8_t *weights_of(const stretch *part, size_t panel)
{
    return part->product->weights + panel * part->product->panel_stride + part->start * QD_PANEL_COLUMNS;
}

static inline int32_t *sums_of(const stretch *part, size_t row, size_t panel)
{
    return part->sums + (row * part->product->panels + panel) * QD_PANEL_COLUMNS;
}

/* Returns the offset from this panel's weights to the next panel's, for prefetching, or 0 for no prefetch. Only the
 * pass over the last rows prefetches: any earlier, the next panel would evict this one from the L1 cache while it is
 * needed. */
static inline size_t distance_to_fetch(const stretch *part, size_t panel, size_t end_row)
{
    const qd_matmul *product = part->product;
    return end_row >= product->rows && panel + 1 < product->panels ? product->panel_stride : 0;
}

static inline __m256i widened_weights(const int8_t *quad, size_t vector)
{
    return _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)quad + vector));
}

/* Adds each two neighbouring 16-bit sums into one of 32 bits. */
static inline __m256i widen_pairs(__m256i words)
{
    return _mm256_madd_epi16(words, _mm256_set1_epi16(1));
}

/* This addition is in assembly because, given the intrinsic, gcc either computes all the products first and spills them
 * to the stack, or copies each sum to another register at every step. */
static inline __m256i add_in_place(__m256i sum, __m256i products)
{
    __asm__ volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(products));
    return sum;
}

static inline void add_columns(__m256i columns, int32_t *sums)
{
    _mm256_storeu_si256((__m256i *)sums, _mm256_add_epi32(columns, _mm256_loadu_si256((const __m256i *)sums)));
}

/* Like add_columns, but for two vectors in which each column has two neighbouring partial sums. */
static inline void add_partial_columns(__m256i first, __m256i second, int32_t *sums)
{
    add_columns(_mm256_permute4x64_epi64(_mm256_hadd_epi32(first, second), _MM_SHUFFLE(3, 1, 2, 0)), sums);
}

#endif
