/* The members of the scalar table. Vector tables call them for runs that are too short for their loops, and for element
 * types that have no vector load. */
#ifndef QD_CORE_KERNELS_SCALAR_SCALAR_H
#define QD_CORE_KERNELS_SCALAR_SCALAR_H

#include "core/kernels/kernels.h"
#include "core/small_floats.h"

void qd_scalar_widen(qd_element element, size_t n, const void *source, float *out);
void qd_scalar_pack(unsigned bits, size_t n, const uint8_t *codes, uint8_t *packed);
void qd_scalar_unpack(unsigned bits, bool is_signed, size_t n, const uint8_t *packed, uint8_t *codes);
bool qd_scalar_binarize(size_t n, const float *x, const float *thresholds, uint8_t *bits);

bool qd_scalar_all_finite(size_t n, const float *x);
bool qd_scalar_range(const qd_patch *patch, const float *x, float *min, float *max);
size_t qd_scalar_range_skipping(const qd_patch *patch, const float *x, float *min, float *max);
bool qd_scalar_magnitudes(size_t rows, size_t length, const float *x, float *amax);
void qd_scalar_measure(size_t n, const float *x, const float *y, qd_report *report);
size_t qd_scalar_count_buckets(size_t n, const float *x, uint32_t *counts);
uint32_t qd_scalar_tiers(size_t n, const float *x);
void qd_scalar_tier_sums(const qd_patch *patch, const float *x, unsigned tier, double *sums);

bool qd_scalar_quantize(const qd_plan *plan, const qd_patch *patch, const float *x, void *codes);
bool qd_scalar_dequantize(const qd_plan *plan, const qd_patch *patch, const void *codes, float *y);
bool qd_scalar_fake_quantize(const qd_plan *plan, const qd_patch *patch, const float *x, float *y, uint64_t *clipped);
void qd_scalar_weighted_errors(const qd_plan *plan, size_t rows, const float *x, const float *importance,
                               float *errors);
void qd_scalar_row_errors(const qd_plan *plan, size_t count, const uint32_t *rows, size_t length, const float *x,
                          float *errors);
bool qd_scalar_gradient(const qd_plan *plan, const qd_patch *patch, const qd_gradient_arrays *arrays);

/* `measure` adds element i to partial sum i % QD_SUM_LANES, and then adds the partial sums in order. Vector kernels
 * can add in exactly that order, and so give the same bits. */
enum { QD_SUM_LANES = 16 };

#endif
