/* What no kernel can beat. */
#ifndef QD_BENCH_KERNELS_LIMITS_H
#define QD_BENCH_KERNELS_LIMITS_H

#include <stddef.h>
#include <stdint.h>

/* Reads `size` bytes, a multiple of 128, from start to end in wide vectors, and returns their exclusive or. */
uint64_t plain_read(const void *data, size_t size);

#endif
