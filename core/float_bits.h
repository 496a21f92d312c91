/* A float32 as its bits. */
#ifndef QD_CORE_FLOAT_BITS_H
#define QD_CORE_FLOAT_BITS_H

#include <stdint.h>
#include <string.h>

enum { QD_F32_MANTISSA_BITS = 23, QD_F32_BIAS = 127, QD_F32_EXPONENT = 0x7f800000, QD_F32_MAGNITUDE = 0x7fffffff };

static inline uint32_t qd_float_bits(float value)
{
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float qd_float_from_bits(uint32_t bits)
{
    float value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* For the exponent of a normal float32. */
static inline float qd_power_of_two(int exponent)
{
    return qd_float_from_bits((uint32_t)(exponent + QD_F32_BIAS) << QD_F32_MANTISSA_BITS);
}

#endif
