/* The table of inner loops. The scalar table is the definition, and every other table gives the same bits.
 *
 * Counts are in elements and may be 0. Kernels need no alignment beyond the element's, stay within their counts, and
 * check only what is stated here. Outputs do not overlap inputs. A kernel that returns a bool gives false when it meets
 * a NaN or an infinity, and its outputs are then unspecified. Rows shorter than QD_SHORT_ROW give right results but are
 * slow, so core/walk.h and core/schemes/extremes.c rearrange them into longer ones. The exception is rows of
 * QD_HALF_ROW with a group each, which the kernels of a plan take two at a time. */
#ifndef QD_CORE_KERNELS_KERNELS_H
#define QD_CORE_KERNELS_KERNELS_H

#include "core/kernels/block_rules.h"
#include "core/kernels/grouped.h"
#include "core/kernels/matmul.h"
#include "core/plan.h"

enum {
    QD_SHORT_ROW = 32,
    QD_HALF_ROW = QD_SHORT_ROW / 2,
    QD_TILE = 4096, /* The elements in a tile: so few that they stay in the nearest cache as floats. */

    /* A float's histogram bucket is its top 17 bits: the sign, the exponent and 8 bits of mantissa. */
    QD_BUCKET_SHIFT = 15,
    QD_BUCKETS = 1 << (32 - QD_BUCKET_SHIFT),
    QD_BUCKET_SLOTS = QD_BUCKETS + 64, /* The counting kernel uses the 64 extra counters as scratch space. */

    /* A float's tier is the top 4 bits of its exponent. The floats of one tier differ so little in size that a double
     * holds the sum of QD_MOST_TIER_TERMS of them exactly, in whatever order they are added. */
    QD_TIER_SHIFT = 27,
    QD_TIER_EXPONENTS = 16,
    QD_MOST_TIER_TERMS = 1 << 14,
};

/* The arrays of one call of the gradient kernel. `first` and `second` get each element's terms of the two sums. */
typedef struct qd_gradient_arrays {
    const float *x;
    const float *g;
    float *output;
    qd_sum_kind sums;
    float *first; /* Not used with QD_SUM_NOTHING. */
    float *second;
} qd_gradient_arrays;

struct qd_kernels {
    const char *name;

    /* Converts any elements to float32, rounding to nearest even. A float64 beyond its range becomes an infinity. */
    void (*widen)(qd_element element, size_t n, const void *source, float *out);
    bool (*all_finite)(size_t n, const float *x);

    /* These two extend `min` and `max`, which are indexed by group, to cover the patch's values; -0 counts as +0.
     * `range_skipping` leaves out NaN and infinities, and returns how many there were. */
    bool (*range)(const qd_patch *patch, const float *x, float *min, float *max);
    size_t (*range_skipping)(const qd_patch *patch, const float *x, float *min, float *max);

    /* Sets `amax[row]` to the largest magnitude in each row. `length` is a multiple of QD_HALF_ROW. */
    bool (*magnitudes)(size_t rows, size_t length, const float *x, float *amax);

    /* The first turns each group's largest magnitude into its scale, in place, and gives false if one overflows. The
     * second gives the plan's `factor` for each scale of a block-scaled dtype. */
    bool (*block_scales)(qd_block_rule rule, size_t groups, float *values);
    void (*block_factors)(qd_block_rule rule, size_t groups, const float *scale, float *factor);

    /* These apply the formulas of core/plan.h to one patch. Codes are not packed. If `clipped` is not NULL, it grows
     * by the number of elements whose unclamped code, u, is outside low..high. */
    bool (*quantize)(const qd_plan *plan, const qd_patch *patch, const float *x, void *codes);
    bool (*dequantize)(const qd_plan *plan, const qd_patch *patch, const void *codes, float *y);
    bool (*fake_quantize)(const qd_plan *plan, const qd_patch *patch, const float *x, float *y, uint64_t *clipped);
    bool (*gradient)(const qd_plan *plan, const qd_patch *patch, const qd_gradient_arrays *arrays);

    /* Compares the inputs `x` with their dequantized values `y`, and updates `signal`, `noise` and `max_abs`. */
    void (*measure)(size_t n, const float *x, const float *y, qd_report *report);

    /* For a search among scales. `x` has `rows` rows of QD_SHORT_ROW finite values, and each column is a group. Sets a
     * group's error to the sum, from the first row on, of importance[row] * (v - (q - after))^2, with v and q as in
     * core/plan.h. That error is not yet multiplied by the square of the scale. Of the plan's arrays it reads only
     * `factor`, to multiply by, and `after`. */
    void (*weighted_errors)(const qd_plan *plan, size_t rows, const float *x, const float *importance, float *errors);
    /* The same for groups that are rows of `length`, a multiple of QD_SHORT_ROW, and with no importance. Sets errors[i]
     * for row rows[i]. Each QD_SHORT_ROW elements add one term to each of some partial sums. */
    void (*row_errors)(const qd_plan *plan, size_t count, const uint32_t *rows, size_t length, const float *x,
                       float *errors);

    /* These convert `n` codes of 2 or 4 bits between one to a byte and packed. The first code is in a byte's lowest
     * bits, and the unused bits of the last byte are written as 0. */
    void (*pack)(unsigned bits, size_t n, const uint8_t *codes, uint8_t *packed);
    void (*unpack)(unsigned bits, bool is_signed, size_t n, const uint8_t *packed, uint8_t *codes);

    /* Writes a 1 bit for each x[i] > thresholds[i] and a 0 bit otherwise, starting at a byte's highest bit. Unused bits
     * are 0. If `thresholds` is NULL, all are 0. */
    bool (*binarize)(size_t n, const float *x, const float *thresholds, uint8_t *bits);

    /* Both take only finite values. The first returns a mask with bit b set if tier b has a value other than 0. The
     * second sets sums[i] to the sum of those values of group `patch->group + i` that are in `tier`. A group has at
     * most QD_MOST_TIER_TERMS values in the patch. */
    uint32_t (*tiers)(size_t n, const float *x);
    void (*tier_sums)(const qd_patch *patch, const float *x, unsigned tier, double *sums);

    /* Adds 1 to the bucket of each value that is not zero, and returns the number of zeros. NaN and infinities land in
     * the buckets of exponent 255. `counts` has QD_BUCKET_SLOTS entries; the caller empties them before they overflow.
     * `n` is below 2^32. */
    size_t (*count_buckets)(size_t n, const float *x, uint32_t *counts);

    /* Multiplies uint8 activations by int8 weights, with exact 32-bit sums. core/kernels/matmul.h has the layout. */
    const qd_matmul_kernel *matmul;

    /* These multiply int8 codes, and floats, by weights in groups. core/kernels/grouped.h defines both. */
    void (*grouped_ints)(const qd_grouped *product, float *totals);
    void (*grouped_floats)(const qd_grouped *product, float *totals);
};

extern const qd_kernels qd_kernels_scalar;

/* Each exists only in a build for its architecture. Reach them through qd_kernels_find. */
extern const qd_kernels qd_kernels_avx2, qd_kernels_avx2_vnni, qd_kernels_avx512, qd_kernels_avx512_vnni;
extern const qd_kernels qd_kernels_neon, qd_kernels_neon_dot;

/* The name of table `index`, or NULL past the last. All tables are listed, even those that this CPU cannot run. Within
 * an architecture the slowest comes first. */
const char *qd_kernels_known(size_t index);

/* The fastest table that this CPU can run, of those listed before the one with the name of `table`, or else scalar. */
const qd_kernels *qd_kernels_slower(const qd_kernels *table);

#endif
