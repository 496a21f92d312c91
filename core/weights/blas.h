/* OpenBLAS, which multiplies the weights that the integer kernels do not. */
#ifndef QD_CORE_WEIGHTS_BLAS_H
#define QD_CORE_WEIGHTS_BLAS_H

#include "core/common.h"
#include "quantd/context.h"

/* Keeps OpenBLAS to the calling thread, since calls are split over quantd's own workers. Call it once, at start. */
void qd_blas_start(void);

/* The kernels that OpenBLAS chose for this CPU, such as "Haswell". */
const char *qd_blas_core_name(void);

/* `input` is [rows, depth] and `weights` is [columns, depth]. None of the three is 0. */
typedef struct qd_float_product {
    size_t rows, columns, depth;
    const float *input;
    const float *weights;
    float *output; /* Rows are `stride` apart. */
    size_t stride;
} qd_float_product;

/* Sets the output to the input times the transposed weights. QD_TOO_LARGE for a size past OpenBLAS's 32 bits. */
qd_status qd_blas_multiply(const qd_context *context, const qd_float_product *product, qd_error *err);

#endif
