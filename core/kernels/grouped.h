/* The matrix products with weights whose scale changes along the depth, from one group to the next.
 *
 * As in matmul.h, a column is one output, and the depth is the dimension that is summed over. The weights are packed in
 * wide panels of 64 columns. A wide panel is a sequence of blocks, and a block holds one group of each column: their
 * scales, their zero points, and then lines of codes. So a product reads the weights once, in order.
 *
 * Codes and zero points are unsigned, and signed ones are raised by half their range. A line has four bytes of the
 * first column, then four of the second, and so on. At 8 bits those are four consecutive codes. At 4 bits their low
 * halves are four consecutive codes, and their high halves are the next four. */
#ifndef QD_CORE_KERNELS_GROUPED_H
#define QD_CORE_KERNELS_GROUPED_H

#include "core/kernels/matmul.h"

enum {
    QD_WIDE_COLUMNS = 64,
    QD_LINE_BYTES = QD_WIDE_COLUMNS * QD_QUAD_DEPTH,
    QD_GROUP_STEP = 8,           /* Each group is padded to a multiple of this, with inputs and weights of 0. */
    QD_MOST_GROUP_DEPTH = 65536, /* 65536 * 255 * 127 is below 2^31, so no sum overflows. */
    QD_FLOAT_STRETCH = 128,
};

typedef struct qd_weight_block {
    float scales[QD_WIDE_COLUMNS];
    uint8_t zero_points[QD_WIDE_COLUMNS];
    uint8_t lines[];
} qd_weight_block;

/* What a product needs to know of a group of int8 inputs. */
typedef struct qd_input_group {
    float scale;
    int32_t code_sum;
} qd_input_group;

/* The product of some rows with one wide panel. */
typedef struct qd_grouped {
    size_t rows, groups;
    /* Both are padded. The last group may be shorter than the others, but takes as much room. */
    size_t group_depth, last_depth;
    unsigned bits; /* 4 or 8. */
    const void *blocks;
    /* An array of [groups, all_rows, group_depth], of which the first `rows` rows count. It holds floats, or int8 codes
     * other than -128. */
    const void *input;
    size_t all_rows;
    const qd_input_group *input_groups; /* With codes, [groups, all_rows]. */
} qd_grouped;

static inline size_t qd_block_bytes(size_t group_depth, unsigned bits)
{
    return sizeof(qd_weight_block) + group_depth * bits / 8 * QD_WIDE_COLUMNS;
}

static inline const qd_weight_block *qd_block_at(const qd_grouped *product, size_t group)
{
    return (const void *)((const uint8_t *)product->blocks +
                          group * qd_block_bytes(product->group_depth, product->bits));
}

static inline size_t qd_depth_of_group(const qd_grouped *product, size_t group)
{
    return group + 1 == product->groups ? product->last_depth : product->group_depth;
}

/* All of these add to `totals`, which is [rows, QD_WIDE_COLUMNS]. With a weight's code w, zero point z and scale sw,
 * the integer products add, for each group in turn, with its input's codes a and scale sa:
 *
 *     (float)sum(a * (w - z)) * (sa * sw)          the sum is exact, and nothing is fused */
void qd_grouped_ints_scalar(const qd_grouped *product, float *totals);
void qd_grouped_ints_avx2(const qd_grouped *product, float *totals);
void qd_grouped_ints_avx2_vnni(const qd_grouped *product, float *totals);
void qd_grouped_ints_avx512_vnni(const qd_grouped *product, float *totals);
void qd_grouped_ints_neon(const qd_grouped *product, float *totals);
void qd_grouped_ints_neon_dot(const qd_grouped *product, float *totals);

/* The float product adds a sum for each QD_FLOAT_STRETCH of each group in turn. It starts at 0, and for each input x:
 *
 *     sum = fmaf(x, (w - z) * sw, sum) */
void qd_grouped_floats_scalar(const qd_grouped *product, float *totals);

#endif
