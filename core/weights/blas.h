/* OpenBLAS, which multiplies the weights that the integer kernels do not. */
#ifndef QD_CORE_WEIGHTS_BLAS_H
#define QD_CORE_WEIGHTS_BLAS_H

/* Keeps OpenBLAS to the calling thread, since calls are split over quantd's own workers. Call it once, at start. */
void qd_blas_start(void);

/* The kernels that OpenBLAS chose for this CPU, such as "Haswell". */
const char *qd_blas_core_name(void);

#endif
