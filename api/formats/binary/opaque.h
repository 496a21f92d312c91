/* The types of safetensors that quantd cannot compute with. A checkpoint may hold them, and they are kept and exported
 * as they came. In between, such a tensor is treated as unsigned integers that cover the same bytes. */
#ifndef QD_API_FORMATS_BINARY_OPAQUE_H
#define QD_API_FORMATS_BINARY_OPAQUE_H

#include "core/tensor.h"

/* A stored weight names its type by an index into this table, so new entries go at the end. Index 0 stands for every
 * type that is not opaque. */
static const struct qd_opaque_dtype {
    const char *safetensors_dtype;
    const char *name;
    qd_element element;
    size_t bits; /* The width of one value. Values narrower than a byte are packed along the last dimension. */
} qd_opaque_dtypes[] = {
    {.bits = 8},
    {"F8_E8M0", "float8_e8m0fnu", QD_U8, 8},
    {"F8_E4M3FNUZ", "float8_e4m3fnuz", QD_U8, 8},
    {"F8_E5M2FNUZ", "float8_e5m2fnuz", QD_U8, 8},
    {"F4", "float4_e2m1fn", QD_U8, 4},
    {"F6_E2M3", "float6_e2m3fn", QD_U8, 6},
    {"F6_E3M2", "float6_e3m2fn", QD_U8, 6},
    {"C64", "complex64", QD_U64, 64},
};

static inline qd_status qd_check_not_opaque(size_t opaque_dtype, const char *name, qd_error *err)
{
    if (opaque_dtype == 0)
        return QD_OK;
    return qd_fail(err, QD_UNSUPPORTED, name,
                   "has the dtype %s, which only a checkpoint may hold; convert it to float32 (F32)",
                   qd_opaque_dtypes[opaque_dtype].safetensors_dtype);
}

/* Returns the shape to write in a safetensors header, given the `shape` of the unsigned integers that stand in for the
 * tensor. The two differ only for packed types, where the header counts values and not bytes. */
static inline qd_shape qd_opaque_shape(size_t opaque_dtype, const qd_shape *shape)
{
    qd_shape unpacked = *shape;
    const size_t bits = qd_opaque_dtypes[opaque_dtype].bits;
    if (bits < 8 && shape->rank > 0)
        unpacked.dims[shape->rank - 1] = shape->dims[shape->rank - 1] * 8 / bits;
    return unpacked;
}

#endif
