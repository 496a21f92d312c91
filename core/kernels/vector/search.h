/* The inner loop of the solver's search for scales. */
#ifndef QD_CORE_KERNELS_VECTOR_SEARCH_H
#define QD_CORE_KERNELS_VECTOR_SEARCH_H

#include "core/kernels/vector/plan.h"

/* `to_format` is a constant in each compiled copy. */
INLINE void sum_weighted_errors(qd_plan plan, bool to_format, size_t rows, const float *x, const float *importance,
                                float *errors)
{
    const qd_small_float format = qd_small_float_of(plan.codes);
    floats factor[VECTORS], low[VECTORS], high[VECTORS], sums[VECTORS];
    load_block(plan.factor, factor);
    EACH (i) {
        low[i] = plan.low - load(plan.after + i * LANES);
        high[i] = plan.high - load(plan.after + i * LANES);
        sums[i] = broadcast(0);
    }
    for (size_t row = 0; row < rows; row++) {
        floats v[VECTORS], codes[VECTORS];
        load_block(x + row * BLOCK, v);
        EACH (i) {
            v[i] *= factor[i];
            codes[i] = to_format ? v[i] : clamp(round_even(v[i]), low[i], high[i]);
        }
        if (to_format)
            to_codes(&plan, format, codes);
        EACH (i)
            sums[i] += importance[row] * ((v[i] - codes[i]) * (v[i] - codes[i]));
    }
    store_block(errors, sums);
}

static void weighted_errors(const qd_plan *plan, size_t rows, const float *x, const float *importance, float *errors)
{
    if (plan->rounding == QD_ROUND_TO_FORMAT)
        sum_weighted_errors(*plan, true, rows, x, importance, errors);
    else
        sum_weighted_errors(*plan, false, rows, x, importance, errors);
}

#endif
