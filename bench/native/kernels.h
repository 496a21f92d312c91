/* Wraps libquantd in functions that library.py can call, so that it is timed in the same process as its peers.
 *
 * Everything runs on the calling thread. A result is written to the memory given to bench_start, and the next call
 * overwrites it. NULL or false means a failure, which bench_error explains. */
#ifndef QD_BENCH_NATIVE_KERNELS_H
#define QD_BENCH_NATIVE_KERNELS_H

#include <stdint.h>

#include "quantd/quantize.h"

/* `table` names the kernel table, or is NULL for the fastest. `memory` must be aligned to 64, and large enough for all
 * that one call allocates. */
QD_API bool bench_start(const char *table, void *memory, size_t size);
QD_API const char *bench_error(void);
QD_API const char *bench_table_name(void);
QD_API const char *bench_blas_name(void);

/* The plain read that the kernels are compared with. It reads `size` bytes, a multiple of 128, in wide vectors, and
 * returns their exclusive or, so that the compiler cannot drop the reads. */
QD_API uint64_t bench_read(const void *data, size_t size);

/* A square matrix, and how it is to be quantized. It borrows `data` and `scale`. */
typedef struct bench_case bench_case;

/* `data` is int8 for bench_dequantize, and floats for the rest. A negative `axis` means one scale per tensor. */
QD_API const bench_case *bench_case_new(const void *data, size_t side, const char *dtype, int axis, size_t block_size,
                                        const float *scale);
QD_API const float *const *bench_range(const bench_case *given); /* The minima, and the maxima. */
QD_API const void *bench_quantize(const bench_case *given);      /* 4-bit codes are packed. */
QD_API const void *bench_dequantize(const bench_case *given);
QD_API const void *bench_fake_quantize(const bench_case *given);
QD_API const uint32_t *bench_histogram(const bench_case *given); /* QD_BUCKETS counts, with zeros in the first. */

/* Finds the scales of a square float matrix and packs its codes, in the block-scaled dtype or, for float8_e4m3fn, in
 * tiles of 128 x 128. `convention` is a qd_convention. */
QD_API const void *bench_quantize_blocks(const float *data, size_t side, const char *dtype, int convention);

/* Square int8 weights of [out, in], with a scale for each row, and /linear's product with them. */
QD_API const void *bench_weights_new(const int8_t *codes, size_t side, const float *scales);
QD_API const float *bench_linear(const void *weights, const float *input, size_t rows);

/* The same for symmetric int4 weights in groups, whose input is quantized group by group, or left as floats. */
QD_API const void *bench_groups_new(const int8_t *codes, size_t side, size_t group_size, const float *scales);
QD_API const float *bench_grouped_linear(const void *groups, const float *input, size_t rows, bool per_block);

#endif
