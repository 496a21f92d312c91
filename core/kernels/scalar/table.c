#include "core/kernels/scalar/scalar.h"

const qd_kernels qd_kernels_scalar = {
    .name = "scalar",
    .widen = qd_scalar_widen,
    .all_finite = qd_scalar_all_finite,
    .range = qd_scalar_range,
    .range_skipping = qd_scalar_range_skipping,
    .magnitudes = qd_scalar_magnitudes,
    .block_scales = qd_block_scales_loop,
    .block_factors = qd_block_factors_loop,
    .quantize = qd_scalar_quantize,
    .dequantize = qd_scalar_dequantize,
    .fake_quantize = qd_scalar_fake_quantize,
    .gradient = qd_scalar_gradient,
    .measure = qd_scalar_measure,
    .weighted_errors = qd_scalar_weighted_errors,
    .pack = qd_scalar_pack,
    .unpack = qd_scalar_unpack,
    .binarize = qd_scalar_binarize,
    .count_buckets = qd_scalar_count_buckets,
    .matmul = qd_matmul_scalar,
};
