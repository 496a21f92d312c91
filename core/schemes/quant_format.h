/* A quantization format is all that decides how a tensor is quantized and what is stored for it.
 *
 * The public qd_scheme cannot gain members, since programs are compiled against its layout, so further facts go here.
 * Whatever compares, stores or hashes a format does so through this file, so that no member can be forgotten. */
#ifndef QD_CORE_SCHEMES_QUANT_FORMAT_H
#define QD_CORE_SCHEMES_QUANT_FORMAT_H

#include "core/schemes/scheme.h"
#include "quantd/blocks.h"

typedef struct qd_quant_format {
    qd_scheme scheme;
    /* QD_F32, QD_F16 or QD_BF16. Under onnx, pytorch and pytorch_quantization, every scale is rounded to this type.
     * Under the other conventions it is the type that the library computes in, which docs/block-formats.md calls T. */
    qd_element scale_element;
    qd_blocks blocks;
} qd_quant_format;

extern const char *const qd_scaling_mode_names[]; /* Indexed by qd_scaling_mode, and ended by NULL. */

/* The format that a scheme has by default, with float32 scales. */
static inline qd_quant_format qd_format_of(const qd_scheme *scheme)
{
    return (qd_quant_format){.scheme = *scheme, .scale_element = QD_F32};
}

/* The type in which a model whose weights are of `element` keeps its scales. */
static inline qd_element qd_scale_element_for(qd_element element)
{
    return element == QD_F16 || element == QD_BF16 ? element : QD_F32;
}

/* The format for an input of `element`. compressed-tensors and torchao compute scales in their input's own type. */
static inline qd_quant_format qd_format_for_input(const qd_scheme *scheme, const qd_blocks *blocks, qd_element element)
{
    const bool is_own = scheme->convention == QD_COMPRESSED_TENSORS || scheme->convention == QD_TORCHAO;
    return (qd_quant_format){*scheme, is_own ? qd_scale_element_for(element) : QD_F32,
                             blocks ? *blocks : (qd_blocks){.global_scale = 0}};
}

/* Whether the dtype has a global scale that is yet to be derived. */
static inline bool qd_format_lacks_global_scale(const qd_quant_format *format)
{
    return qd_dtype_has_global_scale(format->scheme.dtype) && format->blocks.global_scale == 0;
}

static inline bool qd_format_has_tiles(const qd_quant_format *format)
{
    return format->blocks.tile.rank > 0;
}

/* QD_INVALID if the members contradict each other. The second function also refuses `binary`, which has no scale. */
qd_status qd_format_check(const qd_quant_format *format, qd_error *err);
qd_status qd_format_check_scaled(const qd_quant_format *format, qd_error *err);

/* Which elements of a tensor of `shape` share a scale. The format must have passed qd_format_check. */
qd_status qd_format_layout(const qd_quant_format *format, const qd_shape *shape, qd_layout *out, qd_error *err);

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
    QD_FORMAT_SCALING_MODE,
    QD_FORMAT_GLOBAL_SCALE, /* The bits of the float32. */
    QD_FORMAT_TILE_RANK,
    QD_FORMAT_FIELDS,
} qd_format_field;

typedef struct qd_encoded_format {
    uint64_t fields[QD_FORMAT_FIELDS];
    /* Those past the count of axes, or past the tile's rank, are 0. */
    int64_t axes[QD_MAX_RANK];
    uint64_t tile[QD_MAX_RANK];
} qd_encoded_format;

qd_encoded_format qd_format_encode(const qd_quant_format *format);

/* Enums only grow, so a number past the end of one was written by a newer release: that is QD_CONFLICT. What no release
 * can have written is QD_INTERNAL. The caller words the error, and checks that the members agree with each other. */
qd_status qd_format_decode(const qd_encoded_format *encoded, qd_quant_format *out);

#endif
