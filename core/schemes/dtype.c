#include "core/schemes/dtype.h"

#include <string.h>
#include <strings.h>

/* The names of the integer dtypes, by width. Without its first letter, each is the name of the signed dtype. */
static const char uint_names[][sizeof "uint16"] = {"",       "",       "uint2",  "uint3",  "uint4",  "uint5",
                                                   "uint6",  "uint7",  "uint8",  "uint9",  "uint10", "uint11",
                                                   "uint12", "uint13", "uint14", "uint15", "uint16"};

#define SMALL_FLOAT_ROW(element, kind, name, short_name, safetensors, bits, ...)                                       \
    [kind] = {name, short_name, bits, element, 0},

/* The integer kinds come in many widths, so they have no rows here. */
static const struct {
    const char *name;
    const char *short_name;
    int bits;
    qd_element element;
    size_t block_size;
} kinds[] = {[QD_DTYPE_BINARY] = {"binary", "binary", 1, QD_U8, 0},
             [QD_DTYPE_NVFP4] = {"nvfp4", "nvfp4", 4, QD_F4_E2M1, 16},
             [QD_DTYPE_MXFP4] = {"mxfp4", "mxfp4", 4, QD_F4_E2M1, 32},
             [QD_DTYPE_MXFP8] = {"mxfp8", "mxfp8", 8, QD_F8_E4M3, 32},
             QD_SMALL_FLOATS(SMALL_FLOAT_ROW)};

const size_t qd_dtype_kind_count = QD_COUNT(kinds);

bool qd_dtype_exists(qd_dtype dtype)
{
    if (qd_dtype_is_integer(dtype))
        return dtype.bits >= QD_MIN_BITS && dtype.bits <= QD_MAX_BITS;
    return (size_t)dtype.kind < QD_COUNT(kinds) && dtype.bits == kinds[dtype.kind].bits;
}

static const char *without_module(const char *name)
{
    static const char *const modules[] = {"torch.", "np.", "numpy.", "tf.", "jnp.", "ml_dtypes."};
    for (size_t i = 0; i < QD_COUNT(modules); i++) {
        if (strncasecmp(name, modules[i], strlen(modules[i])) == 0)
            return name + strlen(modules[i]);
    }
    return name;
}

qd_status qd_dtype_parse(const char *name, qd_dtype *out, qd_error *err)
{
    const char *bare = without_module(name);
    const char *integer = bare + (bare[0] == 'q' || bare[0] == 'Q'); /* PyTorch and TensorFlow write qint8 for int8. */
    for (int bits = QD_MIN_BITS; bits <= QD_MAX_BITS; bits++) {
        const bool is_unsigned = strcasecmp(integer, uint_names[bits]) == 0;
        if (is_unsigned || strcasecmp(integer, uint_names[bits] + 1) == 0) {
            *out = (qd_dtype){is_unsigned ? QD_DTYPE_UINT : QD_DTYPE_INT, bits};
            return QD_OK;
        }
    }
    for (size_t kind = QD_DTYPE_UINT + 1; kind < QD_COUNT(kinds); kind++) {
        if (strcasecmp(bare, kinds[kind].name) == 0 || strcasecmp(bare, kinds[kind].short_name) == 0) {
            *out = (qd_dtype){(qd_dtype_kind)kind, kinds[kind].bits};
            return QD_OK;
        }
    }
    return qd_fail(err, QD_INVALID, "dtype", "'%.64s' is not known; choose " QD_DTYPE_NAMES, name);
}

const char *qd_dtype_name(qd_dtype dtype)
{
    if (!qd_dtype_exists(dtype))
        return "unknown";
    if (qd_dtype_is_integer(dtype))
        return uint_names[dtype.bits] + (dtype.kind == QD_DTYPE_INT);
    return kinds[dtype.kind].name;
}

qd_element qd_dtype_element(qd_dtype dtype)
{
    if (dtype.kind == QD_DTYPE_INT)
        return dtype.bits <= 8 ? QD_I8 : QD_I16;
    if (dtype.kind == QD_DTYPE_UINT)
        return dtype.bits <= 8 ? QD_U8 : QD_U16;
    return kinds[dtype.kind].element;
}

size_t qd_dtype_block_size(qd_dtype dtype)
{
    return qd_dtype_exists(dtype) ? kinds[dtype.kind].block_size : 0;
}

qd_status qd_dtype_packed_bits(qd_dtype dtype, bool packed, unsigned *out, qd_error *err)
{
    if (packed && dtype.bits != 2 && dtype.bits != 4)
        return qd_fail(err, QD_INVALID, "packed",
                       "only 2- and 4-bit codes are packed, and %s has %d bits; leave this out", qd_dtype_name(dtype),
                       dtype.bits);
    *out = packed ? (unsigned)dtype.bits : 0;
    return QD_OK;
}
