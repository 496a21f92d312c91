/* Estimates from a histogram what quantizing its values to a range would lose. */
#ifndef QD_CORE_CALIBRATE_LOSS_H
#define QD_CORE_CALIBRATE_LOSS_H

#include "core/calibrate/threshold.h"

typedef struct qd_loss {
    double sqnr_db;      /* Infinite if nothing is lost. */
    double zeroed_share; /* Of the values that are not 0, the share that become 0. */
} qd_loss;

/* Takes the values of each bucket to be spread evenly over it. `summary` has a histogram of at least one value.
 * QD_NOT_FINITE if the scale, or a value that a code stands for, overflows float32. */
qd_status qd_estimate_loss(const qd_context *context, const qd_scheme *scheme, const qd_summary *summary,
                           const qd_chosen_range *range, qd_loss *out, qd_error *err);

#endif
