/* Tensors: dense, row-major, in the machine's byte order, and aligned to their element. */
#ifndef QUANTD_TENSOR_H
#define QUANTD_TENSOR_H

#include <stdbool.h>
#include <stddef.h>

#include "quantd/context.h"

/* The type of one element in memory. The daemon saves these numbers in its store, so new ones are added at the end. */
typedef enum qd_element {
    QD_F32,
    QD_F16,
    QD_BF16,
    QD_F64,
    QD_I8,
    QD_U8,
    QD_I16,
    QD_U16,
    QD_I32,
    QD_U32,
    QD_I64,
    QD_U64,
    QD_BOOL,
    QD_F8_E4M3,
    QD_F8_E5M2,
    QD_F4_E2M1, /* Each element takes a byte, and uses its low four bits. */
} qd_element;

enum { QD_MAX_RANK = 16 };

/* Rank 0 is a scalar. */
typedef struct qd_shape {
    size_t rank;
    size_t dims[QD_MAX_RANK];
} qd_shape;

/* A view: it does not own `data`, which may be NULL if there are no elements. */
typedef struct qd_tensor {
    qd_element element;
    qd_shape shape;
    const void *data;
} qd_tensor;

QD_API size_t qd_element_size(qd_element element);

/* The number of elements. The shape must be one that fits in memory. */
QD_API size_t qd_shape_count(const qd_shape *shape);

#endif
