/* The inner loops of the searches for scales: the solver's, and that of method=mse. */
#ifndef QD_CORE_KERNELS_VECTOR_SEARCH_H
#define QD_CORE_KERNELS_VECTOR_SEARCH_H

#include "core/kernels/unrolled.h"
#include "core/kernels/vector/plan_steps.h"

/* Turns scaled values into the squares of their distances from their codes. `to_format` is a constant in each compiled
 * copy. `low` and `high` bound integer codes, less their zero points. */
INLINE void to_squared_errors(const qd_plan *plan, qd_small_float format, bool to_format, const floats low[VECTORS],
                              const floats high[VECTORS], floats v[VECTORS])
{
    floats codes[VECTORS];
    EACH (i)
        codes[i] = to_format ? v[i] : clamp(round_even(v[i]), low[i], high[i]);
    if (to_format)
        to_codes(plan, format, codes);
    EACH (i)
        v[i] = (v[i] - codes[i]) * (v[i] - codes[i]);
}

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
        floats v[VECTORS];
        load_block(x + row * BLOCK, v);
        EACH (i)
            v[i] *= factor[i];
        to_squared_errors(&plan, format, to_format, low, high, v);
        EACH (i)
            sums[i] += importance[row] * v[i];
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

/* Adds up half a block: the upper half to the lower, and so on until one is left. */
INLINE float fold_sums(const floats sums[VECTORS / 2])
{
    typedef float quad __attribute__((vector_size(4 * sizeof(float))));
    quad quads[QD_HALF_ROW / 4];
    memcpy(quads, sums, sizeof quads);
    const quad sum = (quads[0] + quads[2]) + (quads[1] + quads[3]);
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE float row_error(const qd_plan *plan, qd_small_float format, bool to_format, size_t row, size_t length,
                       const float *x)
{
    floats low[VECTORS], high[VECTORS], sums[VECTORS / 2] = {0};
    EACH (i) {
        low[i] = plan->low - broadcast(plan->after[row]);
        high[i] = plan->high - broadcast(plan->after[row]);
    }
    for (size_t at = 0; at < length; at += BLOCK) {
        floats v[VECTORS];
        load_block(x + row * length + at, v);
        EACH (i)
            v[i] *= plan->factor[row];
        to_squared_errors(plan, format, to_format, low, high, v);
        UNROLLED (i, VECTORS / 2)
            sums[i] += v[i] + v[VECTORS / 2 + i];
    }
    return fold_sums(sums);
}

static void row_errors(const qd_plan *plan, size_t count, const uint32_t *rows, size_t length, const float *x,
                       float *errors)
{
    const qd_plan own = *plan;
    const qd_small_float format = qd_small_float_of(own.codes);
    for (size_t i = 0; i < count; i++)
        errors[i] = own.rounding == QD_ROUND_TO_FORMAT ? row_error(&own, format, true, rows[i], length, x)
                                                       : row_error(&own, format, false, rows[i], length, x);
}

#endif
