/* The integer product with weights in groups, for AVX2 without VNNI. vpmaddubsw multiplies unsigned by signed bytes,
 * and adds the products in pairs, which must fit in 16 bits. */
#include "core/kernels/avx2/ops.h"

#define NIBBLE_SUMS_ARE_WORDS
enum { BYTE_OFFSET = 128 };

/* This addition is in assembly for the reason given at add_in_place in matmul_stretch.h. */
INLINE ints dot_nibbles(ints words, bytes weights, bytes inputs)
{
    __asm__("vpaddw %1, %0, %0" : "+x"(words) : "x"(_mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs)));
    return words;
}

INLINE ints add_words(ints sums, ints words)
{
    return sums + (ints)_mm256_madd_epi16((__m256i)words, _mm256_set1_epi16(1));
}

/* Each weight gives its sign to its input. A pair of products is then at most 2 * 128 * 127, which fits. */
INLINE ints dot_bytes(ints sums, bytes weights, bytes inputs)
{
    const __m256i centred = (__m256i)(weights ^ BYTE_OFFSET);
    return add_words(sums,
                     (ints)_mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8((__m256i)inputs, centred)));
}

INLINE ints dot_weights(unsigned bits, ints sums, bytes weights, bytes inputs)
{
    return bits == 8 ? dot_bytes(sums, weights, inputs) : dot_nibbles(sums, weights, inputs);
}

#define GROUPED_INTS qd_grouped_ints_avx2
#include "core/kernels/vector/grouped_ints.h"
