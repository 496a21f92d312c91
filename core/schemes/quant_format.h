/* A quantization format is all that decides how a tensor is quantized and what is stored for it.
 *
 * The public qd_scheme cannot gain members, since programs are compiled against its layout, so further facts go here.
 * Whatever compares, stores or hashes a format does so through this file, so that no member can be forgotten. */
#ifndef QD_CORE_SCHEMES_QUANT_FORMAT_H
#define QD_CORE_SCHEMES_QUANT_FORMAT_H

#include "core/schemes/scheme.h"

typedef struct qd_quant_format {
    qd_scheme scheme;
    qd_element scale_element; /* Every scale is rounded to this type: QD_F32, QD_F16 or QD_BF16. */
} qd_quant_format;

/* The format that a scheme has by default, with float32 scales. */
static inline qd_quant_format qd_format_of(const qd_scheme *scheme)
{
    return (qd_quant_format){*scheme, QD_F32};
}

/* Axes are compared for a tensor of some rank, since -1 is the same as 1 for a matrix. Pass this if the rank is not
 * known. Axes are then equal only if they are the same number. */
#define QD_UNKNOWN_RANK SIZE_MAX

/* Whether both schemes' axes name the same dimensions of a tensor of `rank`, in any order and counted from either
 * end. */
bool qd_same_axes(const qd_scheme *a, const qd_scheme *b, size_t rank);

/* The axes for a message: "[0, 2]", or "none". */
qd_label qd_axes_text(const qd_scheme *scheme);

/* The name of the first parameter in which `b` differs from `a`, or NULL if they quantize a tensor of `rank` alike.
 * Unless `value` is NULL, it gets the text of that parameter in `a`. */
const char *qd_format_difference(const qd_quant_format *a, const qd_quant_format *b, size_t rank, qd_label *value);

/* A helper for functions like qd_format_difference. It prints the text into `value`, unless that is NULL, and returns
 * `parameter`. */
const char *qd_differs_in(const char *parameter, qd_label *value, const char *format, ...) QD_PRINTF(3, 4);

/* A format as 64-bit numbers with no padding, to store or to hash. Stores hold the fields in this order, so a new one
 * goes last, and its 0 must mean what formats meant before it existed. */
typedef enum qd_format_field {
    QD_FORMAT_DTYPE_KIND,
    QD_FORMAT_BITS,
    QD_FORMAT_CONVENTION,
    QD_FORMAT_SYMMETRIC,
    QD_FORMAT_UNSIGNED,
    QD_FORMAT_NARROW_RANGE,
    QD_FORMAT_AXIS_COUNT,
    QD_FORMAT_BLOCK_SIZE,
    QD_FORMAT_SCALE_ELEMENT,
    QD_FORMAT_FIELDS,
} qd_format_field;

typedef struct qd_encoded_format {
    uint64_t fields[QD_FORMAT_FIELDS];
    int64_t axes[QD_MAX_RANK]; /* Those past the count of axes are 0. */
} qd_encoded_format;

qd_encoded_format qd_format_encode(const qd_quant_format *format);

/* Enums only grow, so a number past the end of one was written by a newer release: that is QD_CONFLICT. What no release
 * can have written is QD_INTERNAL. The caller words the error, and checks that the members agree with each other. */
qd_status qd_format_decode(const qd_encoded_format *encoded, qd_quant_format *out);

#endif
