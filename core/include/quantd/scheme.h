/* A scheme says which codes there are, which elements share a scale, and whose arithmetic rounds to them. */
#ifndef QUANTD_SCHEME_H
#define QUANTD_SCHEME_H

#include "quantd/tensor.h"

/* The daemon saves the numbers of the next two enums in its store, so new values are added at the end. */
typedef enum qd_dtype_kind {
    QD_DTYPE_INT,
    QD_DTYPE_UINT,
    QD_DTYPE_FLOAT8_E4M3FN,
    QD_DTYPE_FLOAT8_E5M2,
    QD_DTYPE_FLOAT4_E2M1FN,
    QD_DTYPE_BINARY, /* `x > 0`, with no scale. Only qd_quantize takes it. */
    /* The block-scaled dtypes, which fix the size of a block and the type of its scale. See quantd/blocks.h. */
    QD_DTYPE_NVFP4,
    QD_DTYPE_MXFP4,
    QD_DTYPE_MXFP8,
} qd_dtype_kind;

typedef enum qd_convention {
    QD_ONNX,
    QD_PYTORCH,
    QD_PYTORCH_QUANTIZATION,
    /* The block-scaled dtypes need one of these three. The only other dtype that they take is float8_e4m3fn. */
    QD_COMPRESSED_TENSORS,
    QD_MODELOPT,
    QD_TORCHAO,
} qd_convention;

typedef struct qd_dtype {
    qd_dtype_kind kind;
    int bits; /* 2 to 16 for integers; else the kind's own width. */
} qd_dtype;

typedef struct qd_scheme {
    qd_dtype dtype;
    qd_convention convention;
    bool symmetric;        /* If false, the zero point is derived from the range, unless `is_unsigned`. */
    bool is_unsigned;      /* With a `uint` dtype: keeps the zero point at 0, and refuses negative data. */
    bool narrow_range;     /* Drops the lowest code of an `int` dtype. */
    size_t axis_count;     /* 0 for one scale over the whole tensor. */
    int axes[QD_MAX_RANK]; /* The dimensions that have a scale for each index. -1 is the last. */
    size_t block_size;     /* If not 0, one scale per block along the one axis, or along the last if there is none. */
} qd_scheme;

/* Reads a name such as "int4" or "float8_e4m3fn", in any case, and as frameworks spell it ("torch.qint8", "np.uint8").
 * QD_INVALID, with the choices, for any other. */
QD_API qd_status qd_dtype_parse(const char *name, qd_dtype *out, qd_error *err);

/* The name that qd_dtype_parse reads, in static storage; "unknown" if there is no such dtype. */
QD_API const char *qd_dtype_name(qd_dtype dtype);

/* The scheme that `dtype` and `convention` have by default: one scale for the tensor, or a block-scaled dtype's blocks.
 */
QD_API qd_scheme qd_scheme_default(qd_dtype dtype, qd_convention convention);

/* QD_INVALID if the fields contradict each other. Every function that takes a scheme checks it so. */
QD_API qd_status qd_scheme_check(const qd_scheme *scheme, qd_error *err);

/* The shape that `scale` has for a tensor of `shape`. QD_INVALID if an axis is out of range or repeated. */
QD_API qd_status qd_scheme_scale_shape(const qd_scheme *scheme, const qd_shape *shape, qd_shape *out, qd_error *err);

#endif
