/* Inflates gzip as it arrives. */
#ifndef QD_API_FORMATS_GZIP_H
#define QD_API_FORMATS_GZIP_H

#include "core/arena.h"

typedef struct qd_gzip qd_gzip; /* Lives in the arena, with all of zlib's memory. */

qd_status qd_gzip_new(qd_arena *arena, qd_gzip **out, qd_error *err);

/* Takes bytes from the front of `input`, and gives the next inflated piece, which lasts until the next call.
 * An empty piece means that all of `input` is used. One member may follow another. */
qd_status qd_gzip_inflate(qd_gzip *gzip, qd_bytes *input, qd_bytes *out, qd_error *err);

/* Fails unless the last member has ended. */
qd_status qd_gzip_finish(const qd_gzip *gzip, qd_error *err);

/* Fails if `inflated` is past `allowance`, and more than QD_MAX_GZIP_RATIO times `compressed`: no real tensor is so
 * regular, and a small request would buy much work. */
qd_status qd_check_inflation(uint64_t compressed, uint64_t inflated, uint64_t allowance, qd_error *err);

#endif
