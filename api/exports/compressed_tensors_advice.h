/* Works out the `exclude` with which a refused checkpoint should be sent again. */
#ifndef QD_API_EXPORTS_COMPRESSED_TENSORS_ADVICE_H
#define QD_API_EXPORTS_COMPRESSED_TENSORS_ADVICE_H

#include "api/exports/compressed_tensors_names.h"

/* The globs take at most this many bytes, so that an error's detail has room for its causes too. */
enum { QD_ADVICE_SIZE = 1000 };

/* `faults` has an entry for each weight, which is not NULL if the weight must be kept. This writes globs that keep
 * those and all that earlier globs kept, and that may stand in a URL. It returns false if they do not fit, or would
 * leave nothing to quantize. */
bool qd_advise_exclude(const qd_checkpoint *checkpoint, const char *const *faults, char globs[QD_ADVICE_SIZE]);

#endif
