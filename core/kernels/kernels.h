/* The table of inner loops. The scalar table is the definition, and every other gives the same bits.
 *
 * Counts are in elements and may be 0. Kernels need no alignment beyond the element's, stay within their counts, and
 * check nothing but what they say. Outputs do not overlap inputs. A kernel that returns false has met something that is
 * not finite, and its outputs are then unspecified. Rows shorter than QD_SHORT_ROW are right but slow: core/plan.h and
 * core/schemes/extremes.h work round them. */
#ifndef QD_CORE_KERNELS_KERNELS_H
#define QD_CORE_KERNELS_KERNELS_H

#include "core/kernels/matmul.h"
#include "core/plan.h"

enum {
    QD_SHORT_ROW = 32,
    QD_TILE = 4096, /* How many floats to widen at a time, so that they stay in the nearest cache. */

    QD_BUCKET_SHIFT = 15, /* A float's bucket is its bits, shifted right by this. */
    QD_BUCKETS = 1 << (32 - QD_BUCKET_SHIFT),
    QD_BUCKET_SLOTS = QD_BUCKETS + 64, /* The slots after the buckets are the kernel's scratch space. */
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

    /* Any element to float32. */
    void (*widen)(qd_element element, size_t n, const void *source, float *out);
    bool (*all_finite)(size_t n, const float *x);

    /* Extend `min` and `max`, which are indexed by group, to hold the patch; -0 counts as +0. The second leaves out NaN
     * and infinities, and returns how many there were. */
    bool (*range)(const qd_patch *patch, const float *x, float *min, float *max);
    size_t (*range_skipping)(const qd_patch *patch, const float *x, float *min, float *max);

    /* The plan's arrays are indexed by group. Codes are not packed. If `clipped` is not NULL, the number of elements
     * with u outside low..high is added to it. */
    bool (*quantize)(const qd_plan *plan, const qd_patch *patch, const float *x, void *codes);
    bool (*dequantize)(const qd_plan *plan, const qd_patch *patch, const void *codes, float *y);
    bool (*fake_quantize)(const qd_plan *plan, const qd_patch *patch, const float *x, float *y, uint64_t *clipped);
    bool (*gradient)(const qd_plan *plan, const qd_patch *patch, const qd_gradient_arrays *arrays);

    /* Adds to the report's `signal`, `noise` and `max_abs`. */
    void (*measure)(size_t n, const float *x, const float *y, qd_report *report);

    /* `n` one-byte codes of 2 or 4 bits, the first in a byte's lowest bits. Spare bits are written as 0. */
    void (*pack)(unsigned bits, size_t n, const uint8_t *codes, uint8_t *packed);
    void (*unpack)(unsigned bits, bool is_signed, size_t n, const uint8_t *packed, uint8_t *codes);

    /* One bit for each x > 0, the first in a byte's highest bit. Spare bits are written as 0. */
    bool (*binarize)(size_t n, const float *x, uint8_t *bits);

    /* Adds 1 to the bucket of each value that is not zero, and returns the number of zeros. NaN and infinities land in
     * the buckets of exponent 255. `counts` has QD_BUCKET_SLOTS entries; the caller empties them before they overflow.
     * `n` is below 2^32. */
    size_t (*count_buckets)(size_t n, const float *x, uint32_t *counts);

    /* See core/kernels/matmul.h. */
    void (*matmul)(const qd_matmul *product, int32_t *sums);
};

extern const qd_kernels qd_kernels_scalar;

/* Each exists only in a build for its architecture. Reach them through qd_kernels_find. */
extern const qd_kernels qd_kernels_avx2, qd_kernels_avx2_vnni, qd_kernels_avx512, qd_kernels_avx512_vnni;
extern const qd_kernels qd_kernels_neon, qd_kernels_neon_dot;

/* The names of all tables that quantd has for any CPU, slowest first; NULL past the last. */
const char *qd_kernels_known(size_t index);

#endif
