/* Makes a qd_kernels from the vector loops. Include the instruction set's ops.h before this file. */
#ifndef QD_CORE_KERNELS_VECTOR_TABLE_H
#define QD_CORE_KERNELS_VECTOR_TABLE_H

#include "core/kernels/vector/grouped_floats.h"
#include "core/kernels/vector/plan.h"
#include "core/kernels/vector/reduce.h"
#include "core/kernels/vector/search.h"
#include "core/kernels/vector/tiers.h"

/* `products` ends the names of the table's integer products, as avx2 does in qd_matmul_avx2. */
#define QD_VECTOR_TABLE(table_name, own_quantize, products)                                                            \
    {                                                                                                                  \
        .name = (table_name), .widen = widen, .all_finite = all_finite, .range = range,                                \
        .range_skipping = range_skipping, .magnitudes = magnitudes, .block_scales = qd_block_scales_loop,              \
        .block_factors = qd_block_factors_loop, .quantize = (own_quantize), .dequantize = dequantize,                  \
        .fake_quantize = fake_quantize, .gradient = gradient, .measure = measure, .weighted_errors = weighted_errors,  \
        .row_errors = row_errors, .pack = pack, .unpack = unpack, .binarize = binarize, .tiers = tiers,                \
        .tier_sums = tier_sums, .count_buckets = count_buckets, .matmul = &qd_matmul_##products,                       \
        .grouped_ints = qd_grouped_ints_##products, .grouped_floats = grouped_floats                                   \
    }

#endif
