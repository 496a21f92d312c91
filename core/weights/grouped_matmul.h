/* A linear layer on integer weights in groups along each row. The weights stay packed, whether the input is quantized
 * or not. */
#ifndef QD_CORE_WEIGHTS_GROUPED_MATMUL_H
#define QD_CORE_WEIGHTS_GROUPED_MATMUL_H

#include "core/tensor.h"
#include "quantd/scheme.h"

/* A matrix of [columns, depth], laid out as core/kernels/grouped.h says. */
typedef struct qd_grouped_weights {
    size_t columns, depth;
    size_t group_size; /* At most `depth`, and at most QD_MOST_GROUP_DEPTH. */
    qd_dtype dtype;    /* An integer of up to 8 bits. */
    uint8_t *blocks;
} qd_grouped_weights;

/* The bytes of `blocks`. The matrix's shape must have passed qd_shape_check. */
size_t qd_grouped_size(const qd_grouped_weights *weights);

/* Makes room for `blocks`, once the other members are set. The caller then sets every column. */
qd_status qd_grouped_reserve(qd_arena *arena, qd_grouped_weights *weights, qd_error *err);

/* A weight that the cache cannot hold is packed on every call, and this many columns fill a vector of any CPU. */
enum { QD_COLUMNS_AT_ONCE = 4 };

/* Sets the QD_COLUMNS_AT_ONCE columns from `first`, which is a multiple of that, or as many as are left. Each in turn
 * has `depth` codes of a byte each, and a scale and a one-byte zero point for each group. */
void qd_grouped_set_columns(qd_grouped_weights *weights, size_t first, const void *codes, const float *scales,
                            const void *zero_points);

/* The products copy their input. This is how many rows they can take in about 16 MiB, and at least 1. */
size_t qd_grouped_most_rows(const qd_grouped_weights *weights);

/* Both set `output[row * stride + column]` to the product of a finite float32 matrix, which is not empty, with the
 * transposed weights. The first quantizes the input to symmetric int8 in the weights' groups. A row's result depends
 * neither on the other rows, nor on the kernel table or the workers. */
qd_status qd_grouped_integer_product(const qd_context *context, const qd_tensor *input,
                                     const qd_grouped_weights *weights, float *output, size_t stride, qd_error *err);
qd_status qd_grouped_float_product(const qd_context *context, const qd_tensor *input, const qd_grouped_weights *weights,
                                   float *output, size_t stride, qd_error *err);

#endif
