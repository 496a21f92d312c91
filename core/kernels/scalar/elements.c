/* The scalar kernels that convert elements to float32, and that pack and unpack codes. */
#include "core/kernels/scalar/scalar.h"

#include <math.h>

static inline float decode(qd_small_float format, unsigned code)
{
    const int magnitude = (int)(code & ((1U << (format.bits - 1)) - 1));
    const int exponent = magnitude >> format.mantissa_bits;
    const int one = 1 << format.mantissa_bits;
    const int mantissa = magnitude % one;

    float value = 0;
    if (magnitude > format.largest_code)
        value = mantissa ? NAN : INFINITY;
    else if (exponent == 0)
        value = (float)mantissa * qd_power_of_two(1 - format.bias - format.mantissa_bits);
    else
        value = (float)(one + mantissa) * qd_power_of_two(exponent - format.bias - format.mantissa_bits);
    return qd_float_from_bits(qd_float_bits(value) | code >> (format.bits - 1) << 31);
}

#define WIDEN(type, expression)                                                                                        \
    for (size_t i = 0; i < n; i++) {                                                                                   \
        const type value = ((const type *)source)[i];                                                                  \
        out[i] = (expression);                                                                                         \
    }                                                                                                                  \
    break

#define WIDEN_SMALL_FLOAT(element, ...)                                                                                \
    case element:                                                                                                      \
        WIDEN(uint8_t, decode(qd_small_float_of(element), value));

void qd_scalar_widen(qd_element element, size_t n, const void *source, float *out)
{
    switch (element) {
    case QD_F32:
        WIDEN(float, value);
    case QD_F16:
        WIDEN(uint16_t, decode(QD_FLOAT16_FORMAT, value));
    case QD_BF16:
        WIDEN(uint16_t, qd_float_from_bits((uint32_t)value << 16));
    case QD_F64:
        WIDEN(double, (float)value);
    case QD_I8:
        WIDEN(int8_t, value);
    case QD_U8:
        WIDEN(uint8_t, value);
    case QD_I16:
        WIDEN(int16_t, value);
    case QD_U16:
        WIDEN(uint16_t, value);
    case QD_I32:
        WIDEN(int32_t, (float)value);
    case QD_U32:
        WIDEN(uint32_t, (float)value);
    case QD_I64:
        WIDEN(int64_t, (float)value);
    case QD_U64:
        WIDEN(uint64_t, (float)value);
    case QD_BOOL:
        WIDEN(uint8_t, value ? 1.0F : 0.0F);
        QD_SMALL_FLOATS(WIDEN_SMALL_FLOAT)
    }
}

void qd_scalar_pack(unsigned bits, size_t n, const uint8_t *codes, uint8_t *packed)
{
    const unsigned mask = (1U << bits) - 1;
    for (size_t i = 0; i < n;) {
        unsigned byte = 0;
        for (unsigned shift = 0; shift < 8 && i < n; shift += bits)
            byte |= (codes[i++] & mask) << shift;
        *packed++ = (uint8_t)byte;
    }
}

void qd_scalar_unpack(unsigned bits, bool is_signed, size_t n, const uint8_t *packed, uint8_t *codes)
{
    const unsigned mask = (1U << bits) - 1;
    const unsigned sign = is_signed ? 1U << (bits - 1) : 0;
    for (size_t i = 0; i < n; i++) {
        const unsigned code = ((unsigned)packed[i * bits / 8] >> (i * bits % 8)) & mask;
        codes[i] = (uint8_t)((code ^ sign) - sign);
    }
}

bool qd_scalar_binarize(size_t n, const float *x, const float *thresholds, uint8_t *bits)
{
    for (size_t i = 0; i < n;) {
        unsigned byte = 0;
        for (int bit = 7; bit >= 0 && i < n; bit--, i++)
            byte |= (unsigned)(x[i] > (thresholds ? thresholds[i] : 0)) << bit;
        *bits++ = (uint8_t)byte;
    }
    return qd_scalar_all_finite(n, x);
}
