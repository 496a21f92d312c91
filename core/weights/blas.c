#include "core/weights/blas.h"

#include <cblas.h>

void qd_blas_start(void)
{
    openblas_set_num_threads(1);
}

const char *qd_blas_core_name(void)
{
    return openblas_get_corename();
}
