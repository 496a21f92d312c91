/* The integer matrix product: uint8 activations times int8 weights, summed exactly in 32 bits.
 *
 * A column is one output, and the depth is the dimension that is summed over. The weights are packed in panels of 16
 * columns. A panel is a sequence of 64-byte quads, and a quad holds four consecutive weights of the first column, then
 * four of the second, and so on. That is the order which x86's vpdpbusd and Arm's udot read. The last quad and the last
 * panel are padded with zeros. */
#ifndef QD_CORE_KERNELS_MATMUL_H
#define QD_CORE_KERNELS_MATMUL_H

#include <stddef.h>
#include <stdint.h>

enum {
    QD_PANEL_COLUMNS = 16,
    QD_QUAD_DEPTH = 4,
    QD_QUAD_BYTES = QD_PANEL_COLUMNS * QD_QUAD_DEPTH,
    QD_MATMUL_MAX_ROWS = 24,
    QD_MATMUL_MAX_DEPTH = 65536, /* 65536 * 255 * 128 is below 2^31, so no sum overflows. */
};

typedef struct qd_matmul {
    size_t rows;  /* From 1 to QD_MATMUL_MAX_ROWS. */
    size_t depth; /* From 1 to QD_MATMUL_MAX_DEPTH. Unlike the weights, activations are not padded to a quad. */
    size_t panels;
    const uint8_t *activations;
    size_t row_stride;
    const int8_t *weights; /* The first quad of the first panel. */
    size_t panel_stride;
    const int32_t *weight_sums; /* For each column, the sum of its weights over `depth`. */
} qd_matmul;

/* Activations are prepared once, in a way that each instruction set chooses, and then meet any number of panels. */
typedef struct qd_matmul_kernel {
    /* The bytes that `prepare` needs for each row. The room must be aligned as an arena aligns it. */
    size_t (*room_for_a_row)(size_t depth);
    /* Reads only the members of `product` that describe the activations. */
    void (*prepare)(const qd_matmul *product, void *room);
    /* Writes the product to `sums`, whose shape is [rows, panels * QD_PANEL_COLUMNS]. */
    void (*multiply)(const qd_matmul *product, const void *room, int32_t *sums);
} qd_matmul_kernel;

/* Each exists only in a build for its architecture. */
extern const qd_matmul_kernel qd_matmul_scalar, qd_matmul_avx2, qd_matmul_avx2_vnni, qd_matmul_avx512_vnni;
extern const qd_matmul_kernel qd_matmul_neon, qd_matmul_neon_dot;

#endif
