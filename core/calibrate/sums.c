#include "core/calibrate/sums.h"

#include <math.h>

#include "core/kernels/kernels.h"

enum { UNIT_EXPONENT = -150, WORD_BITS = 64 };

_Static_assert((int)QD_TILE <= (int)QD_MOST_TIER_TERMS, "a tile's sums must be exact");

void qd_exact_sum_merge(qd_exact_sum *total, const qd_exact_sum *part)
{
    bool carry = false;
    for (size_t i = 0; i < QD_EXACT_SUM_WORDS; i++) {
        const bool wrapped = __builtin_add_overflow(total->words[i], part->words[i], &total->words[i]);
        carry = __builtin_add_overflow(total->words[i], (uint64_t)carry, &total->words[i]) || wrapped;
    }
}

/* Adds `number` times 2^shift to `total`. */
static void add_shifted(qd_exact_sum *total, int64_t number, unsigned shift)
{
    const size_t word = shift / WORD_BITS, bit = shift % WORD_BITS;
    const uint64_t sign = number < 0 ? UINT64_MAX : 0;
    qd_exact_sum part;
    for (size_t i = 0; i < QD_EXACT_SUM_WORDS; i++)
        part.words[i] = i < word ? 0 : sign;
    part.words[word] = (uint64_t)number << bit;
    if (bit > 0)
        part.words[word + 1] = sign << bit | (uint64_t)number >> (WORD_BITS - bit);
    qd_exact_sum_merge(total, &part);
}

/* A double holds the sum of one tier exactly, and real data has only two or three tiers. So the kernels do nearly all
 * of the additions, and the long integers take one for each tier and group. */
static void add_patch(const qd_kernels *kernels, const qd_patch *patch, const float *x, qd_exact_sum *sums)
{
    double of_tier[QD_TILE];
    const size_t groups = patch->strided ? patch->length : patch->rows;
    for (uint32_t tiers = kernels->tiers(qd_patch_count(patch), x); tiers != 0; tiers &= tiers - 1) {
        const unsigned tier = (unsigned)__builtin_ctz(tiers), shift = tier * QD_TIER_EXPONENTS;
        const double to_whole = ldexp(1, -UNIT_EXPONENT - (int)shift);
        kernels->tier_sums(patch, x, tier, of_tier);
        for (size_t i = 0; i < groups; i++)
            if (of_tier[i] != 0)
                add_shifted(&sums[patch->group + i], (int64_t)(of_tier[i] * to_whole), shift);
    }
}

void qd_exact_sums_add(const qd_kernels *kernels, const qd_layout *layout, qd_piece piece, qd_exact_sum *sums)
{
    float room[QD_TILE];
    for (size_t at = 0; at < piece.count;) {
        const qd_patch patch = qd_layout_patch(layout, piece.first + at, qd_min_size(QD_TILE, piece.count - at));
        const size_t n = qd_patch_count(&patch);
        add_patch(kernels, &patch, qd_floats_at(kernels, piece.element, piece.data, at, n, room), sums);
        at += n;
    }
}

float qd_exact_sum_mean(const qd_exact_sum *sum, uint64_t count)
{
    /* The words of a small negative number are nearly all ones, and would cancel. So its magnitude is converted, which
     * is its complement plus 1. */
    const bool is_negative = sum->words[QD_EXACT_SUM_WORDS - 1] > INT64_MAX;
    double magnitude = 0;
    for (size_t i = QD_EXACT_SUM_WORDS; i-- > 0;)
        magnitude = magnitude * 0x1p64 + (double)(is_negative ? ~sum->words[i] : sum->words[i]);
    const double units = is_negative ? -(magnitude + 1) : magnitude;
    return (float)ldexp(units / (double)count, UNIT_EXPONENT) + 0.0F;
}
