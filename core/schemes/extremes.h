/* The least and greatest value of each group, of a whole tensor or of one that arrives piece by piece. */
#ifndef QD_CORE_SCHEMES_EXTREMES_H
#define QD_CORE_SCHEMES_EXTREMES_H

#include "core/convert.h"
#include "core/layout.h"

/* A group with no values yet has `min` +infinity and `max` -infinity. -0 counts as +0. */
typedef struct qd_extremes {
    float *min;
    float *max;
    bool skip_non_finite; /* If true, NaN and infinities are left out and counted. If false, they are refused. */
    uint64_t skipped;
} qd_extremes;

qd_status qd_extremes_init(qd_arena *arena, size_t groups, bool skip_non_finite, qd_extremes *out, qd_error *err);

/* Extends the extremes to cover one piece of the tensor, and leaves nothing in the context's arena. QD_NOT_FINITE
 * names `field`, which may be NULL, and the index in the whole tensor. After a failure `extremes` must not be used. */
qd_status qd_extremes_add(const qd_context *context, const qd_layout *layout, qd_piece piece, const char *field,
                          qd_extremes *extremes, qd_error *err);

/* Finds the extremes of a whole tensor, which must be finite. The groups of an empty tensor get 0 for both. */
qd_status qd_extremes_of(const qd_context *context, const qd_layout *layout, const qd_tensor *tensor, const char *field,
                         qd_extremes *out, qd_error *err);

/* Finds each group's largest magnitude, in a new array of the arena. It fails as qd_extremes_of does. */
qd_status qd_magnitudes_of(const qd_context *context, const qd_layout *layout, const qd_tensor *tensor,
                           const char *field, float **out, qd_error *err);

/* The same for groups that are rows of `length`, a multiple of QD_HALF_ROW that divides QD_TILE. `*largest` gets the
 * largest of all. Returns false if a value is not finite. */
bool qd_row_magnitudes(const qd_context *context, const qd_tensor *tensor, size_t length, float *amax, float *largest);

/* Raises `*amax` to the largest magnitude in one piece of a tensor of `shape`. It fails as qd_extremes_add does. */
qd_status qd_extend_magnitude(const qd_context *context, const qd_shape *shape, qd_piece piece, const char *field,
                              float *amax, qd_error *err);

#endif
