/* Converts elements of any type to float32, in which quantization is computed, or to integers or doubles. Also checks
 * that they are finite. */
#ifndef QD_CORE_CONVERT_H
#define QD_CORE_CONVERT_H

#include "core/tensor.h"

/* A run of `count` elements of a tensor. `data` points at the run's first element, whose index in the tensor is
 * `first`. */
typedef struct qd_piece {
    qd_element element;
    const void *data;
    size_t first;
    size_t count;
} qd_piece;

static inline qd_piece qd_whole_piece(const qd_tensor *tensor)
{
    return (qd_piece){tensor->element, tensor->data, 0, qd_tensor_count(tensor)};
}

static inline qd_piece qd_piece_slice(qd_piece piece, size_t offset, size_t count)
{
    const uint8_t *data = (const uint8_t *)piece.data + offset * qd_element_size(piece.element);
    return (qd_piece){piece.element, data, piece.first + offset, count};
}

/* Gives `n` elements of `data`, from index `first` on, as float32. Elements that are float32 already are not copied;
 * others are converted into `room`. */
const float *qd_floats_at(const qd_kernels *kernels, qd_element element, const void *data, size_t first, size_t n,
                          float *room);

/* Sets `out` to `tensor` if that is float32 already, and otherwise to a converted copy in the arena. */
qd_status qd_tensor_to_floats(const qd_context *context, const qd_tensor *tensor, qd_tensor *out, qd_error *err);

/* Converts `tensor` to the integer type `element`, copying it only if its type differs. The values do not pass through
 * float32, which would round large qint32 codes. Returns QD_UNUSABLE, with the index, for a value that `element` cannot
 * hold, or QD_NOT_FINITE if that value is a NaN or an infinity. The error reads "VALUE at INDEX `complaint` from LOW to
 * HIGH". `element` must be an 8-bit or 16-bit integer, or QD_I32. */
qd_status qd_tensor_to_integers(const qd_context *context, const qd_tensor *tensor, qd_element element,
                                const char *field, const char *complaint, qd_tensor *out, qd_error *err);

/* Converts `n` elements of any type to double. That is exact, except for 64-bit integers beyond 2^53. */
void qd_widen_to_doubles(const qd_kernels *kernels, qd_element element, size_t n, const void *source, double *out);

/* QD_NOT_FINITE, naming `field` and the index, if `tensor` holds a NaN or an infinity as float32. */
qd_status qd_tensor_check_finite(const qd_context *context, const qd_tensor *tensor, const char *field, qd_error *err);

/* qd_tensor_check_finite for one piece of a tensor of `shape`. The index in the error is that in the whole tensor. */
qd_status qd_piece_check_finite(const qd_kernels *kernels, const qd_shape *shape, qd_piece piece, const char *field,
                                qd_error *err);

#endif
