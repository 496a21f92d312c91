/* Writes a config's `ignore`: the layers that the loader must leave in float. It takes every other Linear for a
 * quantized one, and gives it random weights if the file has no codes for it. */
#ifndef QD_API_EXPORTS_COMPRESSED_TENSORS_IGNORE_H
#define QD_API_EXPORTS_COMPRESSED_TENSORS_IGNORE_H

#include "api/exports/compressed_tensors_names.h"

/* Appends names and `re:` patterns to the array `ignore`. */
qd_status qd_put_ignored(qd_arena *arena, qd_value *ignore, const qd_checkpoint *checkpoint, qd_error *err);

#endif
