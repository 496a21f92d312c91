/* The facts about a dtype, which is the type of the codes that a tensor is quantized to. */
#ifndef QD_CORE_SCHEMES_DTYPE_H
#define QD_CORE_SCHEMES_DTYPE_H

#include "core/common.h"
#include "core/small_floats.h"

enum { QD_MIN_BITS = 2, QD_MAX_BITS = 16 }; /* The widths of the integer dtypes. */

/* Every dtype's name in one string literal, for messages and for the API reference. */
#define QD_DTYPE_NAMES                                                                                                 \
    "int2 to int16, uint2 to uint16" QD_SMALL_FLOATS(QD_LISTED_NAME) ", nvfp4, mxfp4, mxfp8 or binary"
#define QD_LISTED_NAME(element, kind, name, ...) ", " name

extern const size_t qd_dtype_kind_count;

/* Whether the kind is known, and comes in that width. */
bool qd_dtype_exists(qd_dtype dtype);

static inline bool qd_dtype_is_integer(qd_dtype dtype)
{
    return dtype.kind == QD_DTYPE_INT || dtype.kind == QD_DTYPE_UINT;
}

static inline bool qd_dtype_is_float(qd_dtype dtype)
{
    return !qd_dtype_is_integer(dtype) && dtype.kind != QD_DTYPE_BINARY;
}

/* How many elements share a scale in a block-scaled dtype. It is 0 for any other, which leaves that to the scheme. */
size_t qd_dtype_block_size(qd_dtype dtype);

static inline bool qd_dtype_is_block_scaled(qd_dtype dtype)
{
    return qd_dtype_block_size(dtype) != 0;
}

/* Whether its block scales are E4M3 numbers under one float32 scale for the tensor. */
static inline bool qd_dtype_has_global_scale(qd_dtype dtype)
{
    return dtype.kind == QD_DTYPE_NVFP4;
}

/* Whether it is a microscaling (MX) dtype, whose block scales are powers of two. */
static inline bool qd_dtype_is_mx(qd_dtype dtype)
{
    return qd_dtype_is_block_scaled(dtype) && !qd_dtype_has_global_scale(dtype);
}

/* The element that holds one code of the dtype, when codes are not packed. */
qd_element qd_dtype_element(qd_dtype dtype);

/* The element in which zero points are returned. A float dtype's are always 0, and are returned as int8. */
static inline qd_element qd_dtype_zero_point_element(qd_dtype dtype)
{
    return qd_dtype_is_float(dtype) ? QD_I8 : qd_dtype_element(dtype);
}

/* Sets `out` to a plan's `packed_bits`: the dtype's width if `packed`, and 0 if not. Asking to pack any width but 2 or
 * 4 is QD_INVALID. */
qd_status qd_dtype_packed_bits(qd_dtype dtype, bool packed, unsigned *out, qd_error *err);

#endif
