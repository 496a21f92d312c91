/* Sums the moments of a call's batches as their elements arrive, and stores each batch's as a blob with no record yet.
 */
#ifndef QD_API_MOMENTS_BATCH_H
#define QD_API_MOMENTS_BATCH_H

#include "api/moments/blob.h"

/* Start from `{.call = call}`, in the call's arena. After a failure it must not be used again. */
typedef struct qd_moments_batches {
    qd_call *call;
    bool takes_work_slots; /* Whether each large matrix product of the summing takes a work slot. */
    qd_blob_writer *blobs; /* Keeps the blobs until the call ends. */
    qd_context context;    /* Its arena holds the current batch's sums, and is NULL between batches. */
    qd_triangle sums;
    qd_gram gram;
} qd_moments_batches;

/* `shape` has passed qd_batch_inputs, and is not empty. */
qd_status qd_moments_batch_begin(qd_moments_batches *batches, const qd_shape *shape, qd_error *err);

/* Takes the batch's next elements, which are finite. */
qd_status qd_moments_batch_add(qd_moments_batches *batches, qd_piece piece, qd_error *err);

/* Ends a batch whose elements have all come. QD_NOT_FINITE if a sum has overflowed. */
qd_status qd_moments_batch_end(qd_moments_batches *batches, qd_stored_moments *out, qd_error *err);

#endif
