/* Tensor helpers for quantd's own code. */
#ifndef QD_CORE_TENSOR_H
#define QD_CORE_TENSOR_H

#include "core/arena.h"
#include "quantd/tensor.h"

typedef struct qd_element_traits {
    const char *name; /* As numpy spells it: "float32". */
    size_t size;
    bool is_float;
    /* The element's type name in an .npy file and in a safetensors file. If several elements share a name, a file
     * with that name is read as the first of them in qd_element. */
    const char *npy_code;
    const char *safetensors_dtype;
} qd_element_traits;

extern const qd_element_traits qd_elements[]; /* Indexed by qd_element. */
extern const size_t qd_element_count;

static inline const char *qd_element_name(qd_element element)
{
    return qd_elements[element].name;
}

static inline bool qd_element_is_float(qd_element element)
{
    return qd_elements[element].is_float;
}

/* QD_TOO_LARGE if the rank is above QD_MAX_RANK, or if the product of the non-zero dimensions is so large that a size
 * in bytes could overflow. Every shape from a client passes here before anything multiplies it. */
qd_status qd_shape_check(const qd_shape *shape, const char *field, qd_error *err);

bool qd_shape_equal(const qd_shape *a, const qd_shape *b);

static inline qd_shape qd_vector_shape(size_t length)
{
    return (qd_shape){.rank = 1, .dims = {length}};
}

/* A short text for a message, returned by value: `qd_shape_text(&shape).text` is "[3, 4]". */
typedef struct qd_label {
    char text[QD_MAX_RANK * 22 + 3];
} qd_label;

qd_label qd_shape_text(const qd_shape *shape);
qd_label qd_index_text(const qd_shape *shape, size_t flat_index); /* Where an element is: "[1, 2]". */

size_t qd_tensor_count(const qd_tensor *tensor);
size_t qd_tensor_size(const qd_tensor *tensor); /* In bytes. */

/* Allocates a tensor, describes it in `out`, and returns its elements for the caller to fill. NULL on failure. */
void *qd_tensor_new(qd_arena *arena, qd_element element, const qd_shape *shape, qd_tensor *out, qd_error *err);

#endif
