/* A linear layer on int8 weights: activations are quantized as they come, and the codes multiplied exactly. */
#ifndef QD_CORE_WEIGHTS_INT8_MATMUL_H
#define QD_CORE_WEIGHTS_INT8_MATMUL_H

#include "core/tensor.h"

/* An int8 matrix of [columns, depth], laid out as core/kernels/matmul.h says. */
typedef struct qd_panels {
    size_t columns;
    size_t depth;
    int8_t *codes;
    /* The sum of each column's codes within each stretch of QD_MATMUL_MAX_DEPTH, as a matrix of [stretches, columns
     * rounded up to whole panels]. */
    int32_t *code_sums;
    float *scales;       /* [columns] */
    int8_t *zero_points; /* [columns] */
} qd_panels;

/* The bytes that qd_panels_new takes. The matrix's shape must have passed qd_shape_check. */
size_t qd_panels_size(size_t columns, size_t depth);

/* Makes room for the matrix. The caller then sets every column. */
qd_status qd_panels_new(qd_arena *arena, size_t columns, size_t depth, qd_panels *out, qd_error *err);

void qd_panels_set_column(qd_panels *panels, size_t column, const int8_t *codes, float scale, int8_t zero_point);

/* Activations of [rows, depth] as uint8 codes. The other arrays have an item per row. */
typedef struct qd_activations {
    size_t rows;
    size_t depth;
    const uint8_t *codes;
    const float *scales;
    const uint8_t *zero_points;
    const int64_t *code_sums;
} qd_activations;

/* Quantizes a matrix that is not empty to uint8. With `per_row` it is symmetric, with a scale for each row. Without, it
 * has one scale and zero point, as in ONNX's DynamicQuantizeLinear. */
qd_status qd_quantize_activations(const qd_context *context, const qd_tensor *input, bool per_row, qd_activations *out,
                                  qd_error *err);

/* A view of `count` rows, from row `first` on. */
qd_activations qd_activation_rows(const qd_activations *all, size_t first, size_t count);

/* Sets `sums`, [rows, columns], to the exact sums of (activation - its zero point) * (weight - its zero point). */
qd_status qd_integer_sums(const qd_context *context, const qd_activations *activations, const qd_panels *weights,
                          int64_t *sums, qd_error *err);

/* Computes the same sums, and sets `output[row * stride + column]` to (float)sum * (row's scale * column's scale). */
qd_status qd_integer_product(const qd_context *context, const qd_activations *activations, const qd_panels *weights,
                             float *output, size_t stride, qd_error *err);

#endif
