/* libquantd as plain functions that library.py calls, so that it is timed in the same process as its peers.
 *
 * Everything runs on the calling thread. A result lies in memory that is already mapped, until the next call.
 * NULL or false means a failure, which bench_error explains. */
#ifndef QD_BENCH_KERNELS_H
#define QD_BENCH_KERNELS_H

#include <stdint.h>

#include "quantd/quantize.h"

/* `table` is NULL for the best. `memory` is aligned to 64, and must hold all that one call allocates. */
QD_API bool bench_start(const char *table, void *memory, size_t size);
QD_API const char *bench_error(void);
QD_API const char *bench_table_name(void);
QD_API const char *bench_blas_name(void);

/* What no kernel can beat: reads `size` bytes, a multiple of 128, in wide vectors, and returns their exclusive or. */
QD_API uint64_t bench_read(const void *data, size_t size);

/* A square matrix, and how it is to be quantized. It borrows `data` and `scale`. */
typedef struct bench_case bench_case;

/* `data` is int8 for bench_dequantize, and floats for the rest. `axis` is negative for one scale in all. */
QD_API const bench_case *bench_case_new(const void *data, size_t side, const char *dtype, int axis, size_t block_size,
                                        const float *scale);
QD_API const float *const *bench_range(const bench_case *given); /* The minima, and the maxima. */
QD_API const void *bench_quantize(const bench_case *given);      /* 4-bit codes are packed. */
QD_API const void *bench_dequantize(const bench_case *given);
QD_API const void *bench_fake_quantize(const bench_case *given);
QD_API const uint32_t *bench_histogram(const bench_case *given); /* QD_BUCKETS counts, with zeros in the first. */

/* Square int8 weights of [out, in], with a scale for each row, and /linear's product with them. */
QD_API const void *bench_weights_new(const int8_t *codes, size_t side, const float *scales);
QD_API const float *bench_linear(const void *weights, const float *input, size_t rows);

#endif
