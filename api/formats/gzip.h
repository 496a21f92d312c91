/* Inflates a gzip body piece by piece, as it arrives. */
#ifndef QD_API_FORMATS_GZIP_H
#define QD_API_FORMATS_GZIP_H

#include "core/arena.h"

typedef struct qd_gzip qd_gzip; /* All its memory, and zlib's, is freed with the arena. */

qd_status qd_gzip_new(qd_arena *arena, qd_gzip **out, qd_error *err);

/* Consumes bytes from the front of `input`, and gives the next inflated piece, which is valid until the next call. An
 * empty piece means that all of `input` is consumed. Several gzip files joined end to end ("members") read as one. */
qd_status qd_gzip_inflate(qd_gzip *gzip, qd_bytes *input, qd_bytes *out, qd_error *err);

/* Call this when the body has ended. It fails if the gzip data stopped in the middle of a member. */
qd_status qd_gzip_finish(const qd_gzip *gzip, qd_error *err);

/* Refuses a gzip bomb, with which a small request would cause much work. It fails if the `inflated` size is both over
 * `allowance` and over QD_MAX_GZIP_RATIO times the `compressed` size. Only nearly constant data compresses that
 * well. */
qd_status qd_check_inflation(uint64_t compressed, uint64_t inflated, uint64_t allowance, qd_error *err);

#endif
