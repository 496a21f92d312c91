#include "core/weights/blas.h"

#include <cblas.h>
#include <limits.h>
#include <string.h>

#include "core/split.h"

/* The output is computed in blocks of a fixed size, so the order of each float sum, and hence the result, does not
 * depend on the number of threads. */
enum { BLOCK_ROWS = 256, BLOCK_COLUMNS = 128 };

void qd_blas_start(void)
{
    openblas_set_num_threads(1);
}

const char *qd_blas_core_name(void)
{
    return openblas_get_corename();
}

static void multiply_block(void *argument, size_t index)
{
    const qd_float_product *product = argument;
    const size_t row_blocks = qd_divide_up(product->rows, BLOCK_ROWS);
    const size_t row = index % row_blocks * BLOCK_ROWS, column = index / row_blocks * BLOCK_COLUMNS;
    const int rows = (int)qd_min_size(BLOCK_ROWS, product->rows - row);
    const int columns = (int)qd_min_size(BLOCK_COLUMNS, product->columns - column);
    const int depth = (int)product->depth;
    const float *input = product->input + row * product->depth;
    const float *weights = product->weights + column * product->depth;
    float *output = product->output + row * product->stride + column;
    /* One row goes to sgemv, since sgemm would first copy the weights. The output is zeroed here and then added to:
     * asked to scale it by 0 instead, sgemv could keep a NaN that was left in that memory. */
    if (rows == 1) {
        memset(output, 0, (size_t)columns * sizeof(*output));
        cblas_sgemv(CblasRowMajor, CblasNoTrans, columns, depth, 1, weights, depth, input, 1, 1, output, 1);
    } else {
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, rows, columns, depth, 1, input, depth, weights, depth, 0,
                    output, (int)product->stride);
    }
}

qd_status qd_blas_multiply(const qd_context *context, const qd_float_product *product, qd_error *err)
{
    if (product->depth > INT_MAX || product->stride > INT_MAX)
        return qd_fail(err, QD_TOO_LARGE, "weights", "a float product takes dimensions up to %d; split the matrix",
                       INT_MAX);
    qd_float_product job = *product;
    qd_run_parts(qd_workers_for_product(context, job.rows, job.columns, job.depth),
                 qd_divide_up(job.rows, BLOCK_ROWS) * qd_divide_up(job.columns, BLOCK_COLUMNS), multiply_block, &job);
    return QD_OK;
}
