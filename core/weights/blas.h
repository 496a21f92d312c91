/* Float matrix products through OpenBLAS, for the weights that the kernel tables cannot multiply. */
#ifndef QD_CORE_WEIGHTS_BLAS_H
#define QD_CORE_WEIGHTS_BLAS_H

#include "core/common.h"
#include "quantd/context.h"

/* Stops OpenBLAS from using its own threads, since quantd splits products over its workers. Call it once, at start. */
void qd_blas_start(void);

/* The kernels that OpenBLAS chose for this CPU, such as "Haswell". */
const char *qd_blas_core_name(void);

/* `input` has the shape [rows, depth], and `weights` [columns, depth]. No dimension may be 0. */
typedef struct qd_float_product {
    size_t rows, columns, depth;
    const float *input;
    const float *weights;
    float *output; /* Its rows begin `stride` floats apart. */
    size_t stride;
} qd_float_product;

/* Sets the output to the input times the transposed weights. Returns QD_TOO_LARGE if `depth` or `stride` does not fit
 * the 32-bit integers that OpenBLAS takes. */
qd_status qd_blas_multiply(const qd_context *context, const qd_float_product *product, qd_error *err);

#endif
