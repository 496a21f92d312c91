/* A threshold is the magnitude at which a method clips, and is found by searching a calibrator's histogram. This cache
 * saves repeating the search when an unchanged calibrator is read. The key is a hash of everything that the threshold
 * depends on, so an entry is never stale, even if another replica has changed the store. */
#ifndef QD_API_CALIBRATION_THRESHOLD_CACHE_H
#define QD_API_CALIBRATION_THRESHOLD_CACHE_H

#include "api/route.h"
#include "core/calibrate/threshold.h"

/* Returns an empty cache of fixed size that all threads may share, or NULL. Release it with free. */
qd_threshold_cache *qd_threshold_cache_new(qd_error *err);

/* Chooses the range that `settings` give for `summary`, and searches for a threshold only if the cache lacks it. */
qd_status qd_recall_range(const qd_call *call, const qd_calibrator_settings *settings, const qd_summary *summary,
                          qd_chosen_range *out, qd_error *err);

#endif
