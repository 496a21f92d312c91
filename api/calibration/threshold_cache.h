/* Thresholds that have been searched for, kept so that an unchanged calibrator is not searched again.
 * They are found by a hash of all that they depend on, so none can be stale, whichever replica wrote to the store. */
#ifndef QD_API_CALIBRATION_THRESHOLD_CACHE_H
#define QD_API_CALIBRATION_THRESHOLD_CACHE_H

#include "api/route.h"
#include "core/calibrate/threshold.h"

/* Returns an empty cache of fixed size that all threads may share, or NULL. */
qd_threshold_cache *qd_threshold_cache_new(qd_error *err);

void qd_threshold_cache_free(qd_threshold_cache *cache); /* Accepts NULL. */

/* As qd_choose_range, through the service's cache. */
qd_status qd_recall_range(const qd_call *call, const qd_calibrator_settings *settings, const qd_summary *summary,
                          qd_chosen_range *out, qd_error *err);

#endif
