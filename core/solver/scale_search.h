/* Chooses each group's scale and zero point by trying many, for the least error weighted by the inputs' importance. */
#ifndef QD_CORE_SOLVER_SCALE_SEARCH_H
#define QD_CORE_SOLVER_SCALE_SEARCH_H

#include "core/kernels/kernels.h"
#include "core/schemes/quant_format.h"

enum { QD_MOST_TRIALS = 50 };

typedef struct qd_scale_search {
    qd_plan codes; /* The lowest and highest code, and the rounding. */
    const qd_quant_format *format;
    bool is_block_scaled;
    bool is_symmetric;
    bool signed_scales;
    float zero_point; /* Of a symmetric scheme. */
    size_t trial_count;
    /* Each trial's scale is the group's largest magnitude, or max - min if it is asymmetric, divided by one of
     * these. */
    float steps[QD_MOST_TRIALS];
} qd_scale_search;

/* The search borrows `format`. */
qd_scale_search qd_scale_search_for(const qd_quant_format *format, bool signed_scales, size_t group_length);

/* Searches for QD_SHORT_ROW groups at once. `weights` has `length` rows, with a column for each group, and `importance`
 * has a number for each row. Under a global scale, `scales` gets the steps (see core/schemes/block_scales.h). Returns
 * false if a scale would overflow its type. */
bool qd_search_scales(const qd_kernels *kernels, const qd_scale_search *search, size_t length, const float *weights,
                      const float *importance, float *scales, float *zero_points);

#endif
