/* The members of qd_kernels that all vector tables share, which is all but `name`, `quantize` and `matmul`. Include the
 * instruction set's ops.h before this file. */
#ifndef QD_CORE_KERNELS_VECTOR_TABLE_H
#define QD_CORE_KERNELS_VECTOR_TABLE_H

#include "core/kernels/vector/elements.h"
#include "core/kernels/vector/plan.h"
#include "core/kernels/vector/reduce.h"

#define QD_VECTOR_KERNELS                                                                                              \
    .widen = widen, .all_finite = all_finite, .range = range, .range_skipping = range_skipping,                        \
    .dequantize = dequantize, .fake_quantize = fake_quantize, .gradient = gradient, .measure = measure, .pack = pack,  \
    .unpack = unpack, .binarize = binarize, .count_buckets = count_buckets

#endif
